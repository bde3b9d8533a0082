import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec import msgpack

from omnistage import Audio, Data, Image, Reasoning, Tensors, Text, ToolCall, Video
from omnistage.transport.codec import to_chunk, to_record
from omnistage.transport.messages import Record

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def carried(chunk, sender=None, receiver=None):
    wire = msgpack.encode(to_record(chunk, sender))
    return to_chunk(msgpack.decode(wire, type=Record), "stage", receiver)


@pytest.mark.parametrize(
    "chunk",
    [
        Text("naïve 🎙"),
        Text(""),
        Reasoning("hm"),
        ToolCall("f", "{}", "c", 2),
        Data({"a": [2**70, None, 0.5]}),
    ],
)
def test_plain_chunks_arrive_equal_and_know_their_source(chunk):
    arrived = carried(chunk)
    assert (arrived, arrived.source) == (chunk, "stage")


def test_media_and_token_ids_arrive():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    audio, video = carried(Audio([0.5, -1], 16_000)), carried(Video(pixels[None], 2.5))
    assert (audio.samples.tolist(), audio.sample_rate) == ([0.5, -1], 16_000)
    assert (video.frames.tolist(), video.fps) == ([pixels.tolist()], 2.5)
    assert carried(Image(pixels)).pixels.tolist() == pixels.tolist()
    assert carried(Text("a", token_ids=np.array([7, 8]))).token_ids == (7, 8)


@seeded
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from([np.asarray, np.transpose, lambda a: a[::-2] if a.ndim else a]),
)
def test_arrays_of_any_dtype_shape_and_strides_arrive_bit_for_bit(array, view):
    sent = view(array)
    got = carried(Tensors({"x": sent})).tensors["x"]
    assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    assert got.flags.writeable


def test_a_contiguous_array_is_not_copied():
    array = np.zeros((64, 64), ml_dtypes.bfloat16)
    assert np.shares_memory(np.asarray(to_record(Tensors({"x": array})).buffers[0]), array)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16", "int64", "bool", "complex64"])
def test_torch_tensors_arrive_bit_for_bit_with_or_without_torch(dtype):
    import torch

    from omnistage.engines.torch_arrays import TorchArrays

    whole = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    sent = {
        "whole": whole,
        "turned": whole.T,
        "column": whole[:1, 2],
        "scalar": whole[1, 1],
        "none": whole[:0],
    }
    as_torch = carried(Tensors(sent), TorchArrays(), TorchArrays()).tensors
    as_numpy = carried(Tensors(sent), TorchArrays()).tensors
    for name, tensor in sent.items():
        assert (as_torch[name].dtype, as_torch[name].shape) == (tensor.dtype, tensor.shape)
        assert (as_numpy[name].dtype.name, as_numpy[name].shape) == (dtype, tensor.shape)
        assert as_torch[name].tolist() == as_numpy[name].tolist() == tensor.tolist()


@pytest.mark.parametrize(
    "wrong",
    ["text", Text(5), Text("\ud800"), Data(object()), ToolCall(index="0"), Tensors({"x": np.array([{}])})],
)
def test_what_could_not_be_read_is_refused_when_it_is_yielded(wrong):
    with pytest.raises((TypeError, ValueError)):
        to_record(wrong)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("|O", [1]), ("<f4", [2**40]), ("<f4", [-1, -2]), ("[print(1)]", [8]), ("nope", [8])]
)
def test_a_layout_that_lies_is_refused(dtype, shape):
    with pytest.raises(ValueError, match=r"no array|no known dtype|malformed"):
        to_chunk(Record(16, 0, msgpack.encode({"x": [dtype, shape]}), (bytearray(8),)), "stage")
