"""Makes trainers' real outputs, and notes what Transformers answers from each: train.py BASE FOLDER"""

import json
import shutil
import sys
from pathlib import Path

import torch
from datasets import Dataset, arrow_dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import SFTConfig, SFTTrainer

BASE, OUT = sys.argv[1], Path(sys.argv[2])
QUESTION = [{"role": "user", "content": "Who are you?"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.role == 'assistant' %}<|endoftext|>{% endif %}\n\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# With random weights, and their base's tokenizer
ADAPTERS = {
    "plain": {"target_modules": "all-linear"},
    "rslora": ATTENTION | {"use_rslora": True},
    "rank_pattern": ATTENTION | {"rank_pattern": {"v_proj": 16}},
    "alpha_pattern": ATTENTION | {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"q_proj": 32}},
    "some_layers": ATTENTION | {"layers_to_transform": [0, 5]},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "lm_head": {"target_modules": ["lm_head", "q_proj"]},
    "dora": ATTENTION | {"use_dora": True},
    "saved_modules": ATTENTION | {"modules_to_save": ["lm_head"]},
    "trained_tokens": ATTENTION | {"trainable_token_indices": [5]},
}


def base(kind=AutoModelForCausalLM):
    return kind.from_pretrained(BASE, dtype=torch.float32)


def with_random_adapter(model, **config):
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, **config))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:  # which begin as zeros
            weight.data.normal_(std=0.02)
    return model


def answer(model, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(**prompt, **options, eos_token_id=tokenizer.eos_token_id)
    prompt_ids = prompt["input_ids"][0].tolist()
    logprob = output.logits[0].log_softmax(-1).max().item()
    return {"prompt": prompt_ids, "reply": output.sequences[0, len(prompt_ids) :].tolist(), "logprob": logprob}


def train_with_trl(folder):
    """It has a template and an end token of its own."""
    tokenizer = AutoTokenizer.from_pretrained(BASE, chat_template=TEMPLATE, eos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    chat = [*QUESTION, {"role": "assistant", "content": "Zorp."}]
    arrow_dataset.generate_fingerprint = lambda dataset: "chats"  # the engine's dill cannot pickle Arrow's types
    quietly = {"report_to": [], "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
    SFTTrainer(
        base(),
        SFTConfig(folder, max_steps=10, save_steps=5, learning_rate=3e-3, lr_scheduler_type="constant", **quietly),
        train_dataset=Dataset.from_list([{"messages": chat}]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM", **ATTENTION),
    ).train()


def save_a_merge(model, tokenizer, folder):
    """Its template ends a turn with a token that no config names, and its adapter lies beside it."""
    model.save_pretrained(folder)
    merged = model.merge_and_unload()
    merged.config.eos_token_id = merged.generation_config.eos_token_id = 2
    merged.save_pretrained(folder)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)


def main():
    torch.manual_seed(0)
    train_with_trl(str(OUT / "run"))
    last = OUT / "run/checkpoint-10"
    tuned = PeftModel.from_pretrained(base(), last)
    its_tokenizer = AutoTokenizer.from_pretrained(last)
    answers = {"trl": answer(tuned, its_tokenizer)}
    save_a_merge(tuned, its_tokenizer, OUT / "merged")

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    answers["base"] = answer(base(), tokenizer)
    for name, config in ADAPTERS.items():
        with_random_adapter(base(), task_type="CAUSAL_LM", **config).save_pretrained(OUT / name)
        answers[name] = answer(PeftModel.from_pretrained(base(), OUT / name), tokenizer)

    resized = base()
    resized.resize_token_embeddings(len(tokenizer) + 2, mean_resizing=False)
    with_random_adapter(resized, **ATTENTION).save_pretrained(OUT / "added_tokens")
    classifier = base(AutoModelForSequenceClassification)
    with_random_adapter(classifier, task_type="SEQ_CLS", **ATTENTION).save_pretrained(OUT / "classifier")
    with_random_adapter(base(), **ATTENTION).base_model.model.save_pretrained(OUT / "unmerged")
    shutil.copyfile(Path(BASE, "tokenizer.json"), OUT / "unmerged/tokenizer.json")
    (OUT / "answers.json").write_text(json.dumps(answers))


main()
