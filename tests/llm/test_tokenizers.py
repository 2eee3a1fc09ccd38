"""Each style of tokenizer, as transformers saves it, on the runner's own implementation."""

import json
import random

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.llm import tiny
from xnnlower.hub.decoders import sessions
from xnnlower.hub.texts import opening_tokens
from xnnlower.hub.tokenizer_rewriting import for_runner
from xnnlower.hub.tokenizers import save_tokenizer
from xnnlower.support.errors import ToolError

WORDS = [
    "the",
    "The",
    "café",
    "naïve",
    "안녕",
    "하세요",
    "がんばって",
    "日本",
    "😀",
    "🇫🇷",
    "12345",
    "²",
    "'s",
    "'LL",
    "!?",
    "(",
]
SPACES = [" ", " ", "  ", "     ", "\n", "\n\n\n", "\r\n", "\t", "\xa0", "\u3000"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts(count, seed, names=()):
    draw = random.Random(seed)
    return ["".join(draw.choices([*WORDS, *SPACES, *names], k=draw.randint(1, 9))) for _ in range(count)]


def trained(pieces):
    """Merges cross words and spaces, so a cut in another place gives other tokens."""
    core = Tokenizer(models.BPE())
    if pieces:  # Some characters are left to their bytes.
        core.normalizer = normalizers.Replace(" ", "▁")
        options = {"special_tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    corpus = [text for text in texts(2000, 0) if not (pieces and {"😀", "안"} & set(text))]
    core.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, show_progress=False, **options))
    model = json.loads(core.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def changed(tokenizer, *added, **parts):
    core = tokenizer.backend_tokenizer
    for name, part in parts.items():
        setattr(core, name, part)
    core.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def split_bytes(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def gpt2():
    return transformers.GPT2Tokenizer(**trained(False))


def llama2(**options):
    return transformers.LlamaTokenizer(**trained(True), **options)


TURNS = [AddedToken(name, rstrip=True, special=True, normalized=False) for name in ("<|user|>", "<|end|>")]
PREPENDING = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
STYLES = {
    "gpt2": gpt2,
    "qwen": lambda: transformers.Qwen2Tokenizer(**trained(False)),
    "llama3": lambda: changed(gpt2(), pre_tokenizer=split_bytes(LLAMA3_WORDS)),
    "llama2": lambda: llama2(add_bos_token=True),
    "llama2 legacy": lambda: llama2(legacy=True),
    "llama2 prepending": lambda: changed(llama2(), normalizer=PREPENDING, pre_tokenizer=None),
    "phi3": lambda: changed(llama2(), *TURNS),
    "phi3 prepending": lambda: changed(llama2(), *TURNS, normalizer=PREPENDING, pre_tokenizer=None),
    "phi4": lambda: changed(
        gpt2(), *TURNS, AddedToken("<|sep|>", lstrip=True), pre_tokenizer=split_bytes(LLAMA3_WORDS)
    ),
    "gemma": lambda: changed(
        transformers.GemmaTokenizer(**trained(True)), *(AddedToken("\n" * n, normalized=False) for n in (1, 2))
    ),
    "split in steps": lambda: changed(gpt2(), pre_tokenizer=split_bytes(r"\p{N}{1,3}", LLAMA3_WORDS)),
    "split at spaces": lambda: changed(
        llama2(),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_runner_gives_the_tokens_and_text_of_transformers(style, shared_child, tmp_path):
    tokenizer, notes, file = STYLES[style](), [], tmp_path / "tokenizer.json"
    assert save_tokenizer(tokenizer, len(tokenizer), tmp_path, shared_child, notes) == list(range(len(tokenizer)))
    assert any("NFC" in note for note in notes) == (style == "qwen")
    samples = texts(400, 1, [token.content for token in tokenizer.added_tokens_decoder.values()])
    for text, (tokens, shown) in zip(samples, sessions.round_trips(str(file), samples), strict=True):
        assert tokens == tokenizer(text, add_special_tokens=False)["input_ids"], repr(text)
        assert shown.lstrip(" ") == tokenizer.decode(tokens).lstrip(" ")
    assert sessions.Tokenizer(str(file)).size == len(tokenizer)
    saved = json.loads(file.read_bytes())
    assert for_runner(saved) == saved
    reopened = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (reopened.get_vocab(), opening_tokens(reopened)) == (tokenizer.get_vocab(), opening_tokens(tokenizer))


@pytest.mark.parametrize(
    ("parts", "told"),
    [
        ({"normalizer": normalizers.Lowercase()}, "splits 'The cat sat on the mat.' into"),
        ({"normalizer": normalizers.NFKC()}, "splits 'ﬁve m²"),
        ({"decoder": None}, "shows 'The cat sat on the mat.' as"),
        ({"pre_tokenizer": pre_tokenizers.Whitespace()}, "Whitespace"),
        ({"model": models.WordLevel({"a": 0}, "a")}, "only BPE"),
    ],
)
def test_what_differs_is_refused(parts, told, shared_child, tmp_path):
    with pytest.raises(ToolError, match=told):
        save_tokenizer(changed(tiny.tokenizer(), **parts), 1000, tmp_path, shared_child, [])


def test_an_added_token_without_an_embedding_is_plain_text(shared_child, tmp_path):
    tokenizer, notes, text = tiny.tokenizer(), [], "a <picture> b"
    rows, plain = len(tokenizer), tokenizer(text, add_special_tokens=False)["input_ids"]
    tokenizer.add_tokens(["<picture>"], special_tokens=True)
    assert save_tokenizer(tokenizer, rows, tmp_path, shared_child, notes) == list(range(rows))
    assert sessions.round_trips(str(tmp_path / "tokenizer.json"), [text]) == [(plain, text)]
    assert "<picture>" in notes[0]


def test_a_gap_among_the_ids_hides_no_token():
    stored = {"model": {"vocab": {"a": 0, "b": 3}}, "added_tokens": []}
    assert sorted(for_runner(stored)["model"]["vocab"].values()) == [0, 1, 2, 3]
