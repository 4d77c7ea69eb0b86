import json
from pathlib import Path

import numpy as np
import pytest

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions
from trtq.samples.loading import open_samples

soundfile = pytest.importorskip("soundfile")
WAVEFORM = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}


def tone(rate, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def load(source, shape=("batch", "time"), settings=WAVEFORM, mask=False, **options):
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    inputs = [TensorSpec("x", np.dtype(np.float32), shape)]
    inputs += [TensorSpec("attention_mask", np.dtype(np.int64), shape)] if mask else []
    return open_samples(source, inputs, DataOptions(preprocess=".", **options))


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 16000, 1), ("a.FLAC", 44100, 2), ("a.wav", 8000, 6)]
)
def test_any_rate_and_channels_give_the_same_normalized_wave(name, rate, channels):
    Path("clips").mkdir()
    soundfile.write(f"clips/{name}", np.tile(tone(rate)[:, None], channels), rate)
    values = load("clips")[0]["x"]
    wanted = tone(16000) / tone(16000).std()
    np.testing.assert_allclose(values[0, 200:-200], wanted[200:-200], atol=0.01)


def test_lengths_follow_the_profile_and_padding_is_masked():
    soundfile.write("a.wav", tone(16000), 16000)
    feed = load("a.wav", mask=True, dims="time=10000")[0]
    assert feed["x"].shape == (1, 10000) and feed["attention_mask"].sum() == 8000
    assert load("a.wav", (1, 1, 4000))[0]["x"].shape == (1, 1, 4000)
    soundfile.write("long.wav", tone(1000, 40), 1000)
    assert load("long.wav")[0]["x"].shape == (1, 30 * 16000)


def test_a_spectrogram_is_the_extractors_own():
    transformers = pytest.importorskip("transformers")
    soundfile.write("a.wav", tone(16000), 16000, "FLOAT")
    settings = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}
    wanted = transformers.WhisperFeatureExtractor(chunk_length=1)(tone(16000), sampling_rate=16000)
    got = load("a.wav", ("batch", 80, "frames"), settings)[0]["x"]
    np.testing.assert_allclose(got, wanted["input_features"], atol=1e-3)
    with pytest.raises(InputError, match=r"a\.wav gives input 'x' the shape \[1, 80, 100\]"):
        load("a.wav", (1, 128, 100), settings)


def test_a_file_that_cannot_be_read_is_named():
    Path("bad.wav").write_bytes(b"RIFF1234")
    soundfile.write("empty.wav", np.zeros(0), 16000)
    for name in ("bad.wav", "empty.wav"):
        with pytest.raises(InputError, match=name):
            load(name)
