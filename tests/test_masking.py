import json
import random

import pytest

from gpubench.masking import Mask, credentials_in, is_credential, mask


def test_however_a_stream_is_cut_it_is_masked_as_a_whole():
    rng = random.Random(1)
    for _ in range(2000):
        values = ["".join(rng.choices("ab", k=rng.randint(4, 7))) for _ in range(rng.randint(1, 3))]
        text = "".join(rng.choices([*values, "a", "b", "\n"], k=12))
        cuts = sorted(rng.sample(range(len(text)), rng.randrange(len(text))))
        masker = Mask(values)
        parts = [masker.feed(text[start:end].encode()) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        masked = (b"".join(parts) + masker.flush()).decode()
        assert masked == mask(text, values) or len(values) > 1  # overlapping values may merge either way
        assert not any(value in masked for value in values)


def test_a_whole_line_is_never_held_back():
    assert Mask(["hunter22\n"]).feed(b"a hunter22 and a hunt\n") == b"a *** and a hunt\n"
    assert Mask([]).feed(b"anything") == b"anything"


def test_a_value_is_known_in_json_in_a_url_and_line_by_line():
    value = 'pä"ss/word\nsecond line'
    assert mask(json.dumps({"a": value}), [value]) == '{"a": "***"}'
    assert mask("u:p%C3%A4%22ss%2Fword@host | second line", [value]) == "u:***@host | ***"


@pytest.mark.parametrize(
    "pair",
    [
        *("HF_TOKEN=abcdef", "db_password=letmein", "WANDB_API_KEY=0123456789abcdef", "AWS_SECRET_ACCESS_KEY=a/b+c1"),
        *("X=hf_" + "aB" * 17, "INDEX=https://me:s3cret@host/simple", "DB_PASS=s3cret", "PGPASSWORD=12345678"),
    ],
)
def test_a_credential_is_told_by_its_name_or_its_form(pair):
    assert credentials_in([f"--set={pair}", "--label=TOKEN=abcdef"]) == dict([pair.split("=")])


@pytest.mark.parametrize(
    "pair",
    [
        *("MAX_TOKENS=512", "MAX_TOKEN=4096", "TOKENIZER=bert-base", "EOS_TOKEN=</s>", "key=0123456789abcdef"),
        *("PASS=forward", "USE_AUTH=true", "TOKEN_FILE=/run/token", "URL=http://host:8080/a@b", "BYPASS=l2cache1"),
        *("GOOGLE_APPLICATION_CREDENTIALS=/etc/sa.json", "MODEL=task-specific-finetuned-model-v2", "HF_TOKEN="),
    ],
)
def test_a_setting_is_no_credential(pair):
    assert not is_credential(*pair.split("="))


def test_the_password_of_a_url_is_masked_by_itself():
    assert mask("user=u password=hunter2pass", ["postgres://u:hunter2pass@db/x"]) == "user=u password=***"
