import pytest

from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.faults import SetupError

pytestmark = pytest.mark.slow


def parse(args):
    from omnistage.engines.vllm.flags import parse_flags  # Slow: not while tests are collected.

    return parse_flags(VllmSource(model="a/b", args=args))


def test_yaml_values_become_flags():
    flags = parse(
        {
            "max_model_len": "2k",
            "tp": 2,
            "enforce-eager": True,
            "enable-prefix-caching": False,
            "disable-log-stats": False,
            "revision": None,
            "ignore-patterns": ["a", "b"],
            "hf-overrides": {"rope_theta": 1.5},
            "override-generation-config.max_new_tokens": 7,
            "chat-template": "{{ messages[0].content }}",
            "default-chat-template-kwargs": {"enable_thinking": False},
        }
    )
    assert (flags.model, flags.max_model_len, flags.tensor_parallel_size) == ("a/b", 2000, 2)
    assert (flags.enforce_eager, flags.enable_prefix_caching, flags.disable_log_stats) == (True, False, False)
    assert (flags.revision, flags.ignore_patterns) == (None, ["a", "b"])
    assert flags.hf_overrides == {"rope_theta": 1.5}
    assert flags.override_generation_config == {"max_new_tokens": 7}
    assert flags.chat_template == "{{ messages[0].content }}"
    assert flags.default_chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max-model-length": 1}, "no flag 'max-model-length'; did you mean 'max-model-len'"),
        ({"port": 80}, "'port' is a flag of vLLM's HTTP server"),
        ({"served-model-name": "x"}, "'served-model-name' is a flag of vLLM's HTTP server"),
        ({"dtype": "float7"}, "--dtype: invalid choice: 'float7'"),
        ({"enforce-eager": "no"}, "'enforce-eager' is true or false"),
        ({"chat-template": "missing.jinja"}, "missing.jinja"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(args, message):
    with pytest.raises(SetupError, match=message) as refused:
        parse(args)
    assert "\n" not in str(refused.value)
