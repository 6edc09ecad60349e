import numpy as np
import pytest

from tensorsmith.compiler.data.windows import Windows
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.validation.decoder import sample
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.compiler.validation.decoder.passages import record_reading
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.decoder import DecoderRecord
from tensorsmith.progress import Progress, ignore
from tensorsmith.signature import Signature, TensorSpec

SIGNATURE = Signature((), (TensorSpec("logits", "float32", ()),), {})


class Bigrams:
    """A source and an engine whose logits depend on the last token alone."""

    framework = "NumPy"

    def __init__(self, table):
        self.table = table.astype(np.float32)

    def run(self, batch):
        return {"logits": self.table[batch["input_ids"]]}

    def logits(self, token_ids, prefill=None):
        return self.table[token_ids]


def noise(seed, scale, vocabulary=301):
    return np.random.default_rng(seed).normal(0, scale, (40, vocabulary))


def examine(folder, table, sequences=None, routed=False):
    sequences = sequences or list(np.random.default_rng(0).integers(0, 40, (6, 130)))
    reading = record_reading(Bigrams(table), Windows(sequences, "ids"), folder, Progress())
    return DecoderExam(SIGNATURE, DecoderRecord(table.shape[1], 512), routed, reading)


def judged(exam, table, lossy=True, **gates):
    return exam.mark(Bigrams(table), Judge(GatesSection(**gates), SIGNATURE, lossy), ignore).judgement


@pytest.mark.parametrize("spread", [0.05, 1, 3])
def test_the_lossy_defaults_follow_how_sure_the_source_is(tmp_path, spread):
    table = noise(0, spread) - 90
    exam = examine(tmp_path, table)
    assert not judged(exam, table + noise(1, spread / 4)).failures
    for broken in (noise(1, spread), 0 * table):
        assert any("max_kl" in failure for failure in judged(exam, broken).failures)


def test_an_interval_counts_windows_and_not_tokens(tmp_path):
    table = noise(0, 1)
    exam = examine(tmp_path, table, [np.full(400, token) for token in range(8)])
    wrong = table + noise(1, 1) * (np.arange(40) < 4)[:, None]
    low, high = judged(exam, wrong).figures["logits"]["top1_agreement"].interval
    assert high - low > 0.4


def test_ruled_out_tokens_agree_and_nan_never_passes(tmp_path):
    table = noise(0, 1)
    table[:, 50:60] = -np.inf
    exam = examine(tmp_path, table)
    assert not judged(exam, table, lossy=False).failures
    assert not judged(exam, table).failures
    for value, fault in ((np.nan, "the engine gives NaN"), (-np.inf, "infinite in only one")):
        wrong = table.copy()
        wrong[3, 100] = value
        assert fault in judged(exam, wrong, min_top1_agreement=0).failures[0]


def test_a_model_with_experts_may_tip_a_rare_token_but_not_most(tmp_path):
    table = noise(0, 1)
    rare = table + noise(1, 0.05) * (np.arange(40) == 7)[:, None]
    assert judged(examine(tmp_path, table), rare, lossy=False).failures
    routed = examine(tmp_path, table, routed=True)
    assert not judged(routed, rare, lossy=False).failures
    assert "max_median_error" in judged(routed, table + noise(1, 0.002), lossy=False).failures[0]


def test_a_sample_is_small_at_any_vocabulary_and_bounds_kl_from_below(tmp_path):
    table = noise(0, 4, vocabulary=20_000)
    engine = table + noise(1, 0.5, vocabulary=20_000)
    exam = examine(tmp_path, table, list(np.random.default_rng(0).integers(0, 40, (4, 96))))
    (tmp_path / "sample.npz").write_bytes(sample.encode_sample(sample.abridge(exam.reading)))
    assert (tmp_path / "sample.npz").stat().st_size < 250_000
    kept = DecoderExam(SIGNATURE, exam.record, False, sample.read_sample(tmp_path / "sample.npz"))
    whole, part = (judged(each, engine).figures["logits"] for each in (exam, kept))
    assert 0.7 * whole["kl"].value < part["kl"].value < whole["kl"].value
    for name in ("top1_agreement", "perplexity", "source_perplexity"):
        assert part[name].value == pytest.approx(whole[name].value)


def test_a_sample_that_is_harder_than_the_whole_keeps_its_margin(tmp_path):
    table = noise(0, 3)
    exam = examine(tmp_path, table, [np.repeat([0, 1], [96, 400])] * 4)
    engine = table + noise(1, 1) * (np.arange(40) == 0)[:, None]
    limit = 1.1 * judged(exam, engine).figures["logits"]["kl"].value

    def on(reading, table):
        return judged(DecoderExam(SIGNATURE, exam.record, False, reading), table, max_kl=limit)

    kept = sample.abridge(exam.reading)
    assert on(kept, engine).failures
    kept = sample.move_limits(kept, on(kept, engine), on(exam.reading, engine))
    assert not on(kept, engine).failures
    assert on(kept, table + 1.2 * (engine - table)).failures
