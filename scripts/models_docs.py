"""Prints docs/models.md, with the table of tests/families.py. `make docs` writes it, and a test holds it current."""

import runpy
from pathlib import Path

HERE = Path(__file__).resolve().parent
COLUMNS = ["family", "model type", "full training", "LoRA", "ZeRO-3", "`transformers` sampler", "vLLM", "export"]


def works(family, way, *notes):
    mark = "works" if way in family.sampled else "works\\*"
    return ", ".join([mark, *filter(None, notes)])


def vllm_cell(family):
    if family.no_vllm:
        return f"not tried: {family.no_vllm}"
    precision = "in bfloat16 only" if family.vllm_dtype == "bfloat16" else ""
    return works(family, "vllm", precision, "with torchvision" if family.torchvision else "")


def row(family):
    full = works(family, "full")
    lora = works(family, "lora", family.lora_note)
    return [family.name, f"`{family.kind}`", full, lora, works(family, "zero3"), full, vllm_cell(family), full]


def main():
    families = runpy.run_path(str(HERE.parent / "tests" / "families.py"))["FAMILIES"]
    rows = [COLUMNS, ["---"] * len(COLUMNS), *map(row, families)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    print((HERE / "models_page.md").read_text().replace("{table}", table), end="")


if __name__ == "__main__":
    main()
