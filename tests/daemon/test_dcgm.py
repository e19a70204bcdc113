"""The daemon over a host engine."""

import re
import socket
import urllib.request

import pytest

from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.mark.case("T5")
def test_the_daemon_serves_through_an_engines_restart(engine, background):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    background("serve", "--listen", address)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        try:
            return direct.open(f"http://{address}/metrics", timeout=30).read().decode()
        except OSError:
            return ""

    def dcgm_is(up):
        text = scrape()
        assert "\ngisagent_gpu_power_watts{" in text
        return f'gisagent_source_up{{source="dcgm"}} {up}' in text

    eventually(lambda: "\ngisagent_gpu_power_watts{" in scrape())
    eventually(lambda: dcgm_is(1))
    for uuid, gpu_id in engine.ids().items():
        (info,) = re.findall(rf"^gisagent_gpu_info{{.*{uuid}.*", scrape(), re.M)
        assert f'dcgm_id="{gpu_id}"' in info
    engine.kill()
    eventually(lambda: dcgm_is(0))
    engine.start()
    eventually(lambda: dcgm_is(1))
