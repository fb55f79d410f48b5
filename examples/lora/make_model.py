"""Exports MiniLM with LoRA adapters (Hu et al., arXiv 2106.09685) and a new head."""

import torch
from notes import CLASSES, MODEL, tokenise
from torch import nn
from transformers import AutoModel

import fedbus

RANK = 4


class Lora(nn.Module):
    """A frozen dense layer, plus a trained change of low rank that starts at zero."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


class Classifier(nn.Module):
    """Tells a pump's state from the mean of a note's token embeddings."""

    def __init__(self):
        super().__init__()
        encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
        self.encoder = encoder.requires_grad_(False)
        for block in encoder.encoder.layer:
            attention = block.attention.self
            attention.query, attention.value = Lora(attention.query), Lora(attention.value)
        self.head = nn.Linear(encoder.config.hidden_size, len(CLASSES))

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return {"state": self.head((tokens * mask).sum(1) / mask.sum(1))}


torch.manual_seed(0)
fedbus.export_torch(Classifier(), tokenise(["A first note.", "And a second one."]), "model.onnx")
