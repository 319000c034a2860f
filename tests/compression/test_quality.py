"""The bundled assets on real weights, with questions that they were not trained on."""

import json
import os
from pathlib import Path

import pytest

from pflash import Compressor
from pflash.compression.assets import bundled
from pflash.compression.assets.loading import load_assets
from pflash.errors import ModelError
from pflash.models.model_file import ModelFile
from pflash_tools.corpus.library import library_sets
from support.commands import run_in_process
from support.prompts import built_in, by_default, conversation

pytestmark = pytest.mark.hub

FOLDER = Path(bundled.__file__).parent / "trained" / "smollm2-135m"


@pytest.fixture(scope="module")
def compressor(smollm):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PFLASH_SAFEGUARDS")
        return Compressor(smollm("135M"))


@pytest.fixture(scope="module")
def paragraphs():
    return [question.passages[0].text for question in library_sets(1)[1].questions[:24]]


def evaluate(smollm, *arguments):
    result = run_in_process("eval", *arguments, "--drafter", smollm("135M"), "--methods", "pflash,bm25", "--json")
    return {(row["set"], row["keep_ratio"], row["method"]): row for row in json.loads(result.stdout)}


@pytest.mark.long
def test_more_evidence_survives_than_under_bm25(smollm, safeguarded, tmp_path):
    for data in library_sets(15):
        (tmp_path / data.name).write_text("\n".join(question.model_dump_json() for question in data.questions))
    rows = evaluate(
        smollm, *tmp_path.iterdir(), "--keep-ratio", 0.12, "--questions", 12, "--per-document", 12, "--tokens", 4000
    )
    ours, bm25 = rows["all", 0.12, "pflash"], rows["all", 0.12, "bm25"]
    assert ours["survived"] >= 0.85 and ours["survived"] > bm25["survived"]
    assert ours["request_first"] >= 0.95 and ours["over_budget"] == 0


@pytest.mark.long
@pytest.mark.skipif("QUALITY_DATA" not in os.environ, reason="QUALITY_DATA must name the folder of docs/training.md")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("name", "least"), [("nq", (0.95, 0.98)), ("hotpotqa", (0.78, 0.9)), ("mbpp", (0.92, 0.97))])
def test_the_published_sets(smollm, safeguarded, name, least):
    rows = evaluate(smollm, Path(os.environ["QUALITY_DATA"]) / f"{name}.dev.jsonl.gz", "--per-document", 20)
    for ratio, wanted in zip((0.12, 0.25), least, strict=True):
        assert rows[name, ratio, "pflash"]["survived"] >= max(wanted, rows[name, ratio, "bm25"]["survived"])
        assert rows[name, ratio, "pflash"]["request_first"] >= 0.95


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_first_requests_of_each_tuning_kind_are_shown_what_they_need(smollm, safeguarded):
    flags = ["--suite", "--split", "tuning", "--cases", 2, "--drafter", smollm("135M"), "--json"]
    rows = {row["kind"]: row for row in json.loads(run_in_process("eval", *flags).stdout)["rows"]}
    assert rows["both"]["passed"] >= 0.97 * rows["both"]["cases"]
    assert rows["lookup"]["served"] < 0.45 and rows["lookup-64000-tokens"]["served"] < 0.3
    assert rows["test-log-200-lines"]["served"] < 0.5


def served(compressor, parts, ratio):
    return compressor.compress(conversation("user", "\n\n".join(parts)), ratio)["messages"][0]["content"]


@pytest.mark.long
def test_a_second_hop_is_followed(compressor, paragraphs):
    first = "Harbour Lights\nHarbour Lights is a 1974 film about a ferry pilot. It was directed by Ilse Varnholt."
    second = "Ilse Varnholt\nIlse Varnholt grew up in Tromsø, where her parents ran a bakery, and later moved south."
    decoy = "Marta Quill\nMarta Quill grew up in Leeds, where her parents ran a pharmacy, and later moved south."
    parts = [*paragraphs[:6], decoy, *paragraphs[6:12], second, *paragraphs[12:18], first, *paragraphs[18:]]
    kept = served(compressor, [*parts, "In which town did the director of Harbour Lights spend childhood?"], 0.05)
    assert "[omitted]\n\n[omitted]" not in kept
    assert first in kept and second in kept and decoy not in kept


@pytest.mark.long
@pytest.mark.parametrize(
    ("filler", "fact", "question"),
    [
        (
            "第{}号仓库存放着普通的货物，每天都有工人检查门窗和照明。",
            "备用钥匙藏在蓝色茶壶里面，只有王医生知道。",
            "备用钥匙藏在哪里？",
        ),
        (
            "W magazynie numer {} leżą zwykłe towary, a drzwi sprawdza się co rano.",
            "Zapasowy klucz schowano w czajniku.",
            "Gdzie jest zapasowy klucz",
        ),
        (
            "Order 48{}7 left the depot on time and was signed for.",
            "Order 48213 left the depot late and was lost.",
            "What became of order 48213?",
        ),
    ],
    ids=["Chinese", "Polish", "numbers"],
)
def test_words_find_what_the_drafter_hardly_reads(compressor, filler, fact, question):
    parts = [filler.format(number) for number in range(10, 46)]
    kept = served(compressor, [*parts[:20], fact, *parts[20:], question], 0.2)
    assert fact in kept and question in kept


@pytest.mark.long
def test_the_question_may_come_in_the_message_before_its_material(compressor, paragraphs):
    material = "\n\n".join(paragraphs[:12])
    result = compressor.compress(conversation("user", "where does okafor's cat sleep", "user", material), 0.2)
    assert paragraphs[5] in result["messages"][1]["content"]


@pytest.mark.long
def test_the_budget_widens_for_questions_about_everything_unless_it_is_given(compressor, paragraphs):
    def share(question, ratio=None):
        return len(served(compressor, [*paragraphs, question], ratio)) / len("\n\n".join(paragraphs))

    assert share("On what does Okafor's cat like to sleep?") < 0.55
    assert share("Summarise this.") > 0.99 and share("Count all the spelling mistakes.") > 0.5
    assert share("Summarise this.", 0.3) < 0.4


@pytest.mark.long
@pytest.mark.parametrize("type_name", ["f16", "q4_0"])
def test_the_assets_bind_to_every_conversion(smollm, paragraphs, type_name):
    assets = load_assets(ModelFile(smollm("135M", type_name)), by_default())
    assert assets.head.ranker and assets.segment_probe and assets.request_probe
    parts = [*paragraphs[:5], "where does okafor's cat sleep", *paragraphs[5:12]]
    assert "cat likes to sleep" in served(Compressor(smollm("135M", type_name)), parts, 0.2)


def test_the_assets_are_small_and_give_way(smollm, tmp_path):
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 4e6
    drafter = ModelFile(smollm("135M"))
    assert load_assets(drafter, built_in(PFLASH_SELECT_MODE="budget_only")).hashes == ()
    assert len(load_assets(drafter, by_default({"drafter": str(smollm("135M"))})).hashes) == 3
    assert load_assets(drafter, by_default(PFLASH_SELECT_CHUNK_SIZE="64")).segment_probe is None
    assert load_assets(drafter, by_default(PFLASH_SELECT_QUERY_PARSER="latest_user")).request_probe is None

    drafter.tensors["blk.15.attn_norm.weight"] = drafter.tensors["blk.3.attn_norm.weight"]  # another model of its shape
    assert load_assets(drafter, by_default()).hashes == ()
    with pytest.raises(ModelError, match="another model with the shape"):
        load_assets(drafter, by_default(PFLASH_SCORING_HEAD_GGUF=str(FOLDER / "head.gguf")))
