"""LoRA adapters as PEFT saves them, and PEFT's own model with one applied: the reference for adapter tests."""

import copy
import warnings


def save_adapter(model, folder, seed=0, **lora_config):
    """Saves a LoRA for `model` in which everything trainable has left its initial value, as training would."""
    import peft
    import torch

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | lora_config)
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.1 * torch.randn_like(parameter))
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return folder


def with_adapter(model, folder):
    """PEFT's unmerged model, on a copy of `model`."""
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), str(folder)).eval()
