"""Client for the kubelet's pod-resources API.

It runs in a child process, because gRPC uses much memory and replies can be huge.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gisagent.util.errors import UnavailableError

# Busy nodes exceed gRPC's default limit of 4 MiB.
MAX_REPLY_BYTES = 64 * 2**20
CALL_SECONDS = 10
_LIST = "/v1.PodResourcesLister/List"
_FIXED_WIDTHS = {1: 8, 5: 4}
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}-", re.IGNORECASE)
# NVIDIA's network devices are under nvidia.com too, and are also numbered from 0.
_GPU_RESOURCE = re.compile(r"nvidia\.com/(?:gpu(?:\.shared)?|mig-.+)")


@dataclass(frozen=True)
class Grant:
    """A device that the kubelet gave to a container."""

    namespace: str
    pod: str
    container: str
    device_id: str


class PodResources:
    def __init__(self, socket_path: str) -> None:
        self._path = socket_path

    def grants(self) -> tuple[Grant, ...]:
        try:
            import grpc
        except ImportError:
            from gisagent.util.advice import install_command

            raise UnavailableError(
                f"grpcio is not installed. Run `{install_command('grpcio')}`."
            ) from None
        options = [
            ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
            ("grpc.default_authority", "localhost"),
            ("grpc.enable_http_proxy", 0),
        ]
        try:
            # Use a new channel each time: a reused one backs off for minutes after a kubelet
            # restart.
            with grpc.insecure_channel(f"unix:{self._path}", options) as channel:
                return parse_grants(channel.unary_unary(_LIST)(b"", timeout=CALL_SECONDS))
        except grpc.RpcError as error:
            # gRPC wraps the cause in several layers of "error: ".
            cause = str(error.details()).rpartition("error: ")[2]
            raise UnavailableError(
                f"{self._path} gave no list of pods: {cause}. "
                "Mount the socket's folder, and run as a user who may open it."
            ) from None
        except ValueError as error:
            raise UnavailableError(
                f"{self._path} gave no list of pods: {error}. Check --kubelet-socket."
            ) from None

    def close(self) -> None:
        """Nothing stays open between calls."""


def parse_grants(reply: bytes) -> tuple[Grant, ...]:
    """The GPUs in a ``ListPodResourcesResponse``. Raises ValueError if it is malformed."""
    return tuple(
        Grant(_text(pod, 2), _text(pod, 1), _text(container, 1), device_id)
        for pod in _parts(reply, 1)
        for container in _parts(pod, 3)
        for device_id in _device_ids(container)
    )


def _device_ids(container: bytes) -> Iterator[str]:
    for devices in _parts(container, 2):
        ours = _GPU_RESOURCE.fullmatch(_text(devices, 1))
        for device_id in (part.decode(errors="replace") for part in _parts(devices, 2)):
            # A site may rename the resource, but then only a UUID shows that it is a GPU.
            if ours or _UUID.match(device_id):
                yield device_id
    # A DRA claim's device name needs the API server; some of its CDI names hold the UUID.
    for claim in _parts(container, 5):
        for resource in _parts(claim, 4):
            for cdi_device in _parts(resource, 1):
                name = _text(cdi_device, 1).rpartition("=")[2]
                if _UUID.match(name):
                    yield name


def _text(message: bytes, number: int) -> str:
    return next(_parts(message, number), b"").decode(errors="replace")


def _parts(message: bytes, number: int) -> Iterator[bytes]:
    """The strings or nested messages with this field number in a protobuf message."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        if key & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[key & 7]
        elif key & 7 == 0:
            _, position = _varint(message, position)
        elif key & 7 == 2:
            length, start = _varint(message, position)
            position = start + length
            if key >> 3 == number and position <= len(message):
                yield message[start:position]
        else:
            raise ValueError("the reply is not protobuf")
    if position > len(message):
        raise ValueError("the reply is cut short")


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("the reply is cut short")
