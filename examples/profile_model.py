"""Where a model's time goes, by module, eager beside replay. It writes profile.html."""

import torch
from torch import nn

import respool

device = "cuda" if torch.cuda.is_available() else "cpu"


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, norm_first=True) for _ in range(3)))
        self.head = nn.Linear(128, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.layers(x).mean(0))
        with respool.signpost("topk"):  # code that is no module gets a row of its own
            return scores.softmax(-1).topk(5).indices


report = respool.profile(Classifier().to(device).eval(), torch.randn(64, 2, 128, device=device))
print(report)
report.save("profile.html")
