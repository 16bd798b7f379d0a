"""`recipe new` turns each of verl's example scripts into a recipe with the same settings."""

import json

from rl_recipes.base import overrides, schema
from rl_recipes.frameworks import verl
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.references import InvalidReference, UnknownValue
from rl_recipes.jobs import selection
from rl_recipes.jobs.selection import Selection

IGNORED = {"balance_batch", "ppo_max_token_len_per_gpu", "use_prefix_grouper", "use_torch_compile"}


def value(config, key):
    try:
        return config.get(key)
    except (UnknownValue, InvalidReference):
        return None


def test_each_of_verls_examples_becomes_a_recipe_with_the_same_settings(shared, cli, repository):
    # What names a place in the run's folder, and the attention, which the image decides.
    places = ("train_files", "val_files", "default_local_dir", "custom_reward_function.path")
    examples = json.loads((shared / "verl-examples.json").read_text())
    assert examples
    for number, example in enumerate(examples):
        name, texts = f"example-{number}", example["overrides"]
        made = cli("new", name, "--framework", "verl", *texts, "--json")
        assert made.status == 0, made.text
        target = made.json["targets"][0]
        job = selection.resolve(Selection(name, target))
        hparams = dict(job.settings)
        given = {each.key: each.value for each in map(overrides.parse, texts)}
        left_out = {key for key in given if f"Left out {key}=" in made.err}
        assert {key.rpartition(".")[2] for key in left_out} <= IGNORED
        assert {key: each for key, each in given.items() if key not in left_out}.items() <= hparams.items()

        hardware = {"hardware": f"h100x{example['gpus']}", "nodes": example["nodes"]}
        bare = selection.resolve(Selection(framework="verl", overrides=texts, **hardware))
        theirs, ours = verl.effective(bare), verl.effective(job)
        keys = [*schema.defaults(bare.image.schema), *hparams]
        differing = {key for key in keys if value(theirs, key) != value(ours, key)}
        differing -= {
            key for key in differing if str(value(ours, key)).startswith(("inputs/model", "checkpoints"))
        }
        differing -= left_out | {key for key in differing if theirs.source(key) in left_out}
        if not Layout(bare, theirs).has_critic:
            differing -= set(verl.CRITIC_LINKS)
        rest = [
            key for key in differing if not key.endswith((*places, "attn_implementation", "override_config"))
        ]
        assert not rest, example["script"]
        assert ("cpu" in made.json["targets"]) == ("data.image_key" not in hparams)
