"""A tiny BERT that reads letter by letter."""

from string import ascii_lowercase

import torch
from transformers import BertConfig, BertModel, BertTokenizer


def save_encoder(folder):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *ascii_lowercase,
        *(f"##{a}" for a in ascii_lowercase),
    ]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(words), hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    BertModel(config).save_pretrained(folder)
    return str(folder)
