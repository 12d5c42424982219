description: XLM-RoBERTa, which differs from RoBERTa only in its tokenizer
extends: roberta.yaml
