"""The rules that ask whether a recipe's image holds what its settings and its GPU need."""

from dataclasses import replace

from rl_recipes import images
from rl_recipes.frameworks import verl
from support import own_images
from support.verl_jobs import job
from support.verl_rules import (
    FP16,
    SEPARATE,
    problems,
)


def problems_in(image_name, changes, hardware):
    made = replace(job(changes, hardware, recipe=True), image=images.load(image_name))
    return [problem for problem in verl.check(made) if problem.severity == "error"]


def test_cuda_13_has_no_kernels_for_a_v100():
    (problem,) = problems(FP16, "v100x1!")
    assert "CUDA 13" in problem.message


def test_a_b200_needs_an_image_in_which_flashinfer_compiles(repository):
    (problem,) = problems_in("verl-cuda@v1", "", "b200x1")
    assert (problem.key, "verl-cuda@v2" in problem.fix) == ("hardware", True)
    own_images.write(
        repository, "own-toolkit", extends="verl-cuda@v1", environment={"CUDA_HOME": "/usr/local/cuda"}
    )
    own_images.write(repository, "theirs", extends="verl-cuda@v1", prebuilt=f"theirs@sha256:{'0' * 64}")
    for name in ["verl-cuda@v2", "verl-harbor-cuda@v2", "own-toolkit", "theirs"]:
        assert problems_in(name, "", "b200x1") == []


def test_the_backend_that_a_fix_recommends_is_in_the_image_or_the_fix_says_so():
    def of_backend(image_name, backend):
        found = problems_in(image_name, f"{SEPARATE} rollout.checkpoint_engine.backend={backend}", "h100x8")
        return [problem for problem in found if problem.key.endswith("checkpoint_engine.backend")]

    assert "cupy" in of_backend("verl-cuda@v1", "naive")[0].fix
    assert "cupy" not in of_backend("verl-cuda@v2", "naive")[0].fix
    assert of_backend("verl-cuda@v2", "nccl") == []
    assert "needs nixl" in of_backend("verl-cuda@v2", "nixl")[0].message
