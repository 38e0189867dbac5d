"""A tokenizer for the tiny models, whose words are the numbers below 60."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def number_tokenizer():
    vocabulary = ["<pad>", "<end>", "+", "=", *map(str, range(60))]
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
