"""`recipe new` turns each of verl's example scripts into a recipe with the same settings."""

import json

from support.verl_scripts import assert_becomes_the_same_recipe


def test_each_of_verls_examples_becomes_a_recipe_with_the_same_settings(shared, cli, repository):
    examples = json.loads((shared / "verl-examples.json").read_text())
    assert examples
    for number, example in enumerate(examples):
        assert_becomes_the_same_recipe(
            cli, f"example-{number}", example["overrides"], example["gpus"], example["nodes"]
        )
