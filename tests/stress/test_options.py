import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.stress.plan import LoadPlan, Memory, parse_plan
from gisagent.util.errors import UsageError


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"duration": "1.5h"}, {"duration": 5400}),
        ({"duration": "0"}, {"duration": 0}),
        ({"dtype": " BF16 "}, {"dtype": "bf16"}),
        ({"dtype": "torch.float16", "fp16": True}, {"dtype": "fp16"}),
        ({"memory": "50 %"}, {"memory": Memory(share=0.5)}),
        ({"memory": "0.25"}, {"memory": Memory(share=0.25)}),
        ({"memory": "0"}, {"memory": Memory(share=0)}),
        ({"memory": "1.5 GiB"}, {"memory": Memory(size=3 << 29)}),
        ({"memory": "512m"}, {"memory": Memory(size=512 << 20)}),
        ({"util": "50%"}, {"utilization": 0.5}),
        ({"util": "100"}, {}),
        ({"power": "300 W"}, {"power": 300}),
        ({"max_temp": "85°C"}, {"max_temp": 85}),
        ({"units": " Tensor-BF16, fp32;fp32 sfu"}, {"units": ("fp32", "sfu", "tensor_bf16")}),
        ({"units": "ALL"}, {}),
        ({"seed": " 4294967295"}, {"seed": 2**32 - 1}),
        ({"seed": "0"}, {"seed": 0}),
        ({"inject_fault": "SM: 007 :Shared memory"}, {"inject_fault": "sm:7:shared_memory"}),
    ],
)
def test_options_are_read_as_people_type_them(typed, meant):
    assert parse_plan(**typed) == LoadPlan(**meant)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--dtype fp61", "Did you mean"),
        ("--memory 50", "50%"),
        ("--memory 150%", "--memory"),
        ("--util 0.5", "from 1 to 100"),
        ("--util nan", "--util"),
        ("--util 50 --power 100", "one of them"),
        ("--fp16 --dtype fp64", "contradicts"),
        ("--dtype fp8 --size 100", "multiple of 16"),
        ("--size 0", "--size"),
        ("--units fp23", "Did you mean"),
        ("--units ,", "l2_cache"),
        ("--seed 4294967296", "--seed"),
        ("--inject-fault sm:1", "sm:5:fp32"),
        ("--inject-fault sm:1:fp64 --units fp32", "Add it to --units"),
        ("--pulse --util 50", "--pulse"),
        ("--engine builtin --fp16", "needs torch"),
        ("--engine torch --units fp32", "needs the builtin engine"),
        ("--engine torch --inject-fault sm:0:fp32", "needs the builtin engine"),
        ("--engine cuda", "auto, builtin, torch"),
        ("--duration soon", "90s"),
        ("--python /nowhere/python", "--python"),
        ("--output /dev/null/x", "--output"),
        ("--pytorch 9", "torch index 9"),
    ],
)
def test_bad_usage_exits_2_and_says_what_would_do(node, words, said):
    done = node.run("run-stress", *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


@given(
    st.sampled_from(["dtype", "size", "memory", "memory_time", "util", "power", "max_temp"])
    | st.sampled_from(["units", "seed", "inject_fault"]),
    st.text() | st.text("0123456789.,%gmibwc -e", max_size=12),
)
def test_any_text_gives_a_sane_plan_or_a_message(name, text):
    with contextlib.suppress(UsageError):
        plan = parse_plan(**{name: text})
        assert 0 <= (plan.memory.share or 0) <= 1
        assert 0 <= (plan.utilization or 0) < 1
        assert 0 <= plan.memory_time < 1
