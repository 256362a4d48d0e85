import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mia_eval import InputError
from mia_eval.engine.cast import Cast
from mia_eval.profile.loading import ProfileSource, shipped_profiles
from mia_eval.profile.text import parse_yaml
from mia_eval.sdk import Access


def resolve(profile, *overrides, on_cpu=False):
    return ProfileSource.read(profile, overrides).resolve(on_cpu=on_cpu)


def written(tmp_path, text, name="mine.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_profile_is_valid_and_has_the_baseline(name, on_cpu):
    inverters = Cast.of(resolve(name, on_cpu=on_cpu)).inverters
    assert "look-alike" in inverters or not any(Access.SCORES in attack.access for attack in inverters.values())


def test_a_child_keeps_what_it_does_not_mention(tmp_path):
    written(tmp_path, "extends: faces-quick\ninversion: {classes: 7}\nseed: 3", "parent.yaml")
    profile = resolve(written(tmp_path, "extends: parent.yaml\nseed: 4\nreconstruction: null"))
    assert (profile.seed, profile.inversion.classes, profile.reconstruction) == (4, 7, None)
    assert profile.inversion.attacks == resolve("faces-quick").inversion.attacks


def test_another_plugin_does_not_inherit_its_predecessors_options(tmp_path):
    written(tmp_path, "extends: faces-quick\nprior: {name: stylegan2, crop: 0.5}", "parent.yaml")
    assert resolve(written(tmp_path, "extends: parent.yaml\nprior: {name: linear}")).prior == [{"name": "linear"}]


def test_set_reaches_plugins_by_name_or_position():
    sets = ("inversion.attacks.ppa.smoother.samples=3", "inversion.attacks.2.top=10", "judge.dlib.weights=x.dat")
    cast = Cast.of(resolve("faces-hires", *sets))
    assert (cast.inverters["ppa"].smoother.samples, cast.inverters["look-alike"].top) == (3, 10)
    assert cast.judges[1].weights == "x.dat"


def test_the_cpu_budget_never_overrides_the_user(tmp_path):
    assert resolve("faces-hires", on_cpu=True).inversion.classes < resolve("faces-hires").inversion.classes
    assert resolve("faces-hires", "inversion.classes=77", on_cpu=True).inversion.classes == 77
    child = written(tmp_path, "extends: faces-hires\ninversion: {classes: 90, attacks: [mirror]}")
    inversion = resolve(child, on_cpu=True).inversion
    assert (inversion.classes, inversion.attacks) == (90, [{"name": "mirror"}])


def test_files_are_found_beside_the_profile(tmp_path):
    prior = written(tmp_path, "", "prior.safetensors")
    profile = resolve(written(tmp_path, "extends: faces-quick\nprior: {name: linear, weights: prior.safetensors}"))
    assert profile.prior[0]["weights"] == str(prior)


CLEAN = "extends: faces-quick\nseed: 10\ninversion:\n  attacks:\n    - {name: posterior, penalty: 0.001}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("10", "010"),
    ],
)
def test_a_profile_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    clean, other = resolve(written(tmp_path, CLEAN, "clean.yaml")), resolve(written(tmp_path, saved))
    assert Cast.of(other).spelt_out(other) == Cast.of(clean).spelt_out(clean)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("inversion.clases=4", "Did you mean 'classes'"),
        ("invresion.classes=4", "Did you mean 'inversion'"),
        ("inversion.attacks.posterior.step=4", "Did you mean 'steps'"),
        ("inversion.attacks.posterior.smoother={name: taa, sample: 2}", "smoother: unknown key 'sample'"),
        ("inversion.attacks=[posterio]", "Did you mean 'posterior'"),
        ("inversion.attacks=[glass]", "no attack named 'glass'"),
        ("inversion.attacks.ppa.steps=3", "no entry 'ppa'"),
        ("inversion.classes=0", "expected a count"),
        ("inversion.classes=true", "expected a count"),
        ("inversion.classes", "KEY=VALUE"),
        ("inversion.defense=negative-smoothing", "mia-eval train --defense"),
        ("model.std=0", "greater than 0"),
        ("thresholds.low=50", "less than or equal to 15"),
    ],
)
def test_a_wrong_option_is_named(override, message):
    with pytest.raises(InputError, match=message):
        Cast.of(resolve("faces-quick", override))


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{n}: &{n} [{', '.join([f'*{m}'] * 9)}]\n" for m, n in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: the key 'seed' is given twice"),
        ("inversion:\n\tclasses: 3", "not tabs"),
        ("extends: mine.yaml", "extends itself"),
        ("extends:\xa0faces-quick\nseed: 1", "no-break space"),
        ("extends: faces-quik", "Did you mean 'faces-quick'"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("", "no keys and values"),
        ("a: &a [*a]", "nested"),
        pytest.param(BOMB, "expands to more than", id="aliases"),
        pytest.param("a: " + "[" * 5000, "nested", id="depth"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve(written(tmp_path, text))


KEYS = [
    "prior",
    "judge",
    "inversion",
    "inversion.classes",
    "inversion.attacks.0.smoother",
    "model.mean",
    "data.class_names",
    "reconstruction.splits",
    "seed.x",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "taa", "linear", "all"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "attacks", 1]), inner),
    max_leaves=5,
)


@given(st.sampled_from(KEYS), VALUES, st.text(alphabet="ab:-[]{}&*!<, \n'\"10", max_size=20))
def test_any_input_is_accepted_or_explained(key, value, text):
    """Any other exception fails this."""
    with contextlib.suppress(InputError):
        assert Cast.of(ProfileSource.read("faces-quick", {key: value}).resolve()).priors
    with contextlib.suppress(InputError):
        parse_yaml(text, "test")
