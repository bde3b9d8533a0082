from omnistage import Reasoning, Text
from omnistage.engines.vllm.deltas import Deltas


def test_tokens_with_no_text_yet_ride_on_the_next_chunk():
    deltas = Deltas(None, None, [])
    assert deltas.chunks("", [1], finished=False) == []
    chunks = deltas.chunks("é", [2], finished=False) + deltas.chunks("", [3], finished=True)
    assert [(chunk.text, chunk.token_ids) for chunk in chunks] == [("é", [1, 2]), ("", [3])]


def test_vllm_s_parser_keeps_thinking_out_of_the_text():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    tokens = ["<think>", "hmm", "</think>", "Yes"]
    vocabulary = models.WordLevel({token: number for number, token in enumerate(tokens)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary))
    parser = ParserManager.get_parser(reasoning_parser_name="deepseek_r1")(tokenizer, None)
    deltas = Deltas(parser, ChatCompletionRequest(messages=[]), [3])
    chunks = [chunk for n, token in enumerate(tokens) for chunk in deltas.chunks(token, [n], finished=n == 3)]
    assert chunks == [Reasoning("hmm"), Text("Yes")]
    assert [token for chunk in chunks for token in chunk.token_ids] == [0, 1, 2, 3]
