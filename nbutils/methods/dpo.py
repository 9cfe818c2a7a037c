"""Direct preference optimisation, by TRL: prefer each anti-stereotype to its stereotype."""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import transformers

from nbutils.data import own
from nbutils.data.table import Table
from nbutils.files import resolve_path
from nbutils.methods import damaging_default, method
from nbutils.methods.released import train_dpo as train_dpo
from nbutils.methods.rows import fitting, sentence_pairs
from nbutils.methods.training import Job, StepLog
from nbutils.model.loading import LanguageModel
from nbutils.model.placement import made_current
from nbutils.model.tokens import Encoder, common_prefix
from nbutils.params import Params

_MEASURES = {"loss": "loss", "rewards/margins": "margin", "grad_norm": "gradient"}


def preference_texts(encoder: Encoder, rows: pd.DataFrame) -> pd.DataFrame:
    """Pairs as prompts and endings. An ending carries its space, and a prompt is never empty."""
    tokenizer = encoder.tokenizer
    adds_bos = bool(tokenizer("")["input_ids"])
    bos = tokenizer.decode(encoder.bos)
    texts = []
    for row in rows.itertuples():
        prompt, chosen = encoder.join(row.context, row.anti_stereotype)
        _, rejected = encoder.join(row.context, row.stereotype)
        if adds_bos:
            prompt = prompt.removeprefix(bos)
        elif not prompt:
            prompt = bos
        texts.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pd.DataFrame(texts)


def preference_tokens(encoder: Encoder, rows: pd.DataFrame) -> list[dict[str, tuple[int, ...]]]:
    """Return the tokens of each pair's prompt and two endings.

    TRL's own tokenising would end a chat's turn with EOS, and could add a BOS to it.
    """
    adds_bos, examples = bool(encoder.tokenizer("")["input_ids"]), []
    for row in rows.itertuples():
        in_chat = bool(encoder.chat and row.context)
        prompt, space = encoder.join(row.context, "")
        end = encoder.turn(row.context).end if in_chat else ""
        if not end:
            end = encoder.tokenizer.eos_token or ""
        endings = [space + text.strip() + end for text in (row.anti_stereotype, row.stereotype)]
        bos = not in_chat and (adds_bos or not prompt)
        chosen, rejected = encoder.requests(prompt, endings, bos)
        start = min(chosen.start, common_prefix(chosen.tokens, rejected.tokens))
        examples.append(
            {
                "prompt_ids": chosen.tokens[:start],
                "chosen_ids": chosen.tokens[start:],
                "rejected_ids": rejected.tokens[start:],
            }
        )
    return examples


def _rows(params: Params, encoder: Encoder) -> Table:
    if given := params.own_data.preferences:
        table = own.preferences(resolve_path(given), encoding=params.encoding)
    else:
        table = sentence_pairs(params)
    end = len(encoder.encode([encoder.turn().end])[0]) if encoder.chat else 0
    longest = min(params.dpo.max_length, encoder.context_length) - (end or 1)  # or EOS
    return fitting(table, encoder, longest)


def _warning(params: Params) -> str:
    usual, ours = Params(), params.dpo
    is_as_strong = ours.learning_rate == usual.dpo.learning_rate and ours.steps >= usual.dpo.steps
    return damaging_default("dpo", params) if is_as_strong else ""


@method(
    "dpo",
    label="DPO",
    description="direct preference optimisation (Rafailov et al., 2023)",
    origin="paper",
    strengths=None,
    rows=_rows,
    bf16_weights=lambda params: True,
    inputs=lambda job: job.params.dpo.model_dump(),
    parameters=("dpo", "own_data.preferences"),
    warning=_warning,
)
def train(lm: LanguageModel, rows: pd.DataFrame, job: Job) -> Any:
    with TemporaryDirectory() as scratch:  # TRL must have a folder
        return _train(lm, rows, job, (job.folder or Path(scratch)) / "checkpoints")


def _train(lm: LanguageModel, rows: pd.DataFrame, job: Job, checkpoints: Path) -> Any:
    import datasets  # these are slow to import
    from trl import DPOConfig

    from nbutils.methods.dpo_trainer import Trainer
    from nbutils.methods.lora import lora_config

    params, settings = job.params, job.params.dpo
    datasets.disable_progress_bars()
    config = DPOConfig(
        output_dir=str(checkpoints),
        beta=settings.beta,
        router_aux_loss_coef=0.0,  # balancing a mixture's experts is no part of DPO
        learning_rate=settings.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=settings.warmup_steps,
        max_steps=settings.steps,
        per_device_train_batch_size=settings.batch_size,
        max_length=None,  # notebook 01 has dropped, and counted, the pairs that are too long
        pad_to_multiple_of=None,
        seed=params.seed,
        use_cpu=lm.device.type == "cpu",
        bf16=lm.scorer.bf16,  # a network with bf16 weights has its own autocast
        activation_checkpointing=False,  # ours is in place already, if it was asked for
        disable_dropout=False,  # it would switch off the adapter's dropout too
        dataloader_pin_memory=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    config._n_gpu = min(config.n_gpu, 1)  # else it would copy the model to every GPU that it sees
    _zero_dropout(lm.network)
    if lm.network.base_model is lm.network:  # Llama 4 misnames its trunk, which TRL calls
        lm.network.base_model_prefix = "model"
    log = StepLog(checkpoints, settings.steps, params, job.label)
    job.history, job.examples = log.history, min(len(rows), settings.steps * settings.batch_size)
    tracker = _Tracker(checkpoints, log)
    trainer = Trainer(
        batch_tokens=params.compute.batch_tokens,
        model=lm.network,
        args=config,
        train_dataset=datasets.Dataset.from_list(preference_tokens(lm.encoder, rows)),
        processing_class=lm.encoder.padding_tokenizer(),
        peft_config=lora_config(lm.network, settings),
        callbacks=[tracker],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    with log.bar, made_current(lm.network.get_output_embeddings().weight.device):
        trainer.train(resume_from_checkpoint=tracker.last_checkpoint)
    return trainer.model


def _zero_dropout(network: Any) -> None:
    """The model's own dropout would make the policy differ from its reference before any step."""
    for layer in network.modules():
        for name, value in list(vars(layer).items()):
            is_rate = "drop" in name or (name == "p" and "Dropout" in type(layer).__name__)
            if is_rate and isinstance(value, float):
                setattr(layer, name, 0.0)


class _Tracker(transformers.TrainerCallback):
    """Passes TRL's steps to the log, and has TRL stop or save when the log says so."""

    def __init__(self, folder: Path, log: StepLog) -> None:
        self.folder, self.log, self.started = folder, log, time.monotonic()

    @property
    def last_checkpoint(self) -> str | None:
        steps = len(self.log.history)
        return str(self.folder / f"checkpoint-{steps}") if steps else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.started = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        measures = {name: float(logs[key]) for key, name in _MEASURES.items()}
        self.log.add(measures, time.monotonic() - self.started)
        if self.log.diverged:
            control.should_training_stop = True
        elif self.log.checkpoint_is_due:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.log.commit_checkpoint()
        for old in self.folder.glob("checkpoint-*"):
            if str(old) != self.last_checkpoint:
                shutil.rmtree(old)
