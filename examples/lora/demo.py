"""Fine-tune a small language model with LoRA, on one text file a site."""

import sys
from pathlib import Path

from examples.launch import Flower, demonstrate, parse_config, show
from examples.lora.lora_app import texts

APP = Path(__file__).parent


def main():
    config = parse_config(APP, __doc__)
    try:
        sites = len(texts.load(config["data"]))
    except ValueError as error:
        sys.exit(str(error))
    if sites < 2:
        sys.exit(f"{config['data']} has one .txt file. A federation needs two or more.")
    with Flower(HF_HUB_DISABLE_TELEMETRY="1") as flower:
        print(f"Starting {sites} simulated sites...", flush=True)
        flower.run(APP, config, sites, show(r"Round \d+, federated"))
    print(f"The shared adapter is in {config['output']}, and each site's own in site-N below it.")
    print("Load one with PeftModel.from_pretrained(base_model, folder).")


if __name__ == "__main__":
    demonstrate(main)
