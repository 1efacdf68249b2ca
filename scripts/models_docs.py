"""Prints docs/models.md, with the table of tests/families.py. `make docs` writes it, and a test holds it current."""

import runpy
from pathlib import Path

HERE = Path(__file__).resolve().parent


def vllm_note(family):
    if family.no_vllm:
        return f"not tried: {family.no_vllm}"
    precision = "only with `model.dtype=bfloat16`" if family.vllm_dtype == "bfloat16" else ""
    return ", ".join(filter(None, [precision, "needs torchvision" if family.torchvision else ""]))


def main():
    families = runpy.run_path(str(HERE.parent / "tests" / "families.py"))["FAMILIES"]
    noted = [family for family in families if family.lora_note or vllm_note(family)]
    plain = ", ".join(family.name for family in families if family not in noted)
    lines = [f"The families are {plain}, and these, which have notes:", "", "| family | LoRA | vLLM |", "|---|---|---|"]
    lines += [f"| {family.name} | {family.lora_note} | {vllm_note(family)} |" for family in noted]
    print((HERE / "models_page.md").read_text().replace("{table}", "\n".join(lines)), end="")


if __name__ == "__main__":
    main()
