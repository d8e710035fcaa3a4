import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

import napari_stx

SPOTS = np.array([(3, 20, 30), (5, 70, 25), (4, 45, 60), (6, 15, 75), (3, 80, 80)])


def use_layers(user):
    project_bar = user.dock.workflow.project_bar
    user.menu(project_bar.open_menu, "Layers that are open…")
    project_bar.dialog.apply()
    problem = project_bar.dialog.problem.text()
    user.wait()
    return problem


def test_molecules_sit_on_the_spots_of_a_scaled_and_shifted_stack(user):
    stack = np.zeros((10, 96, 96))
    stack[tuple(SPOTS.T)] = 30_000
    stack = np.random.default_rng(0).poisson(100 + gaussian_filter(stack, 1.3)).astype("u2")
    image = user.viewer.add_image(stack, scale=(5, 1.46, 1.46), translate=(10, 300, -200))
    assert not use_layers(user)
    user.press(user.cards["decode"].run)
    ours = user.scene.manager.get(user.scene.pictures.names("raw")[0])
    np.testing.assert_allclose(ours.extent.world, image.extent.world)

    user.viewer.dims.ndisplay = 3
    points = user.viewer.layers["Molecules as points"]
    found = [image.world_to_data(points.data_to_world(one)) for one in points.data]
    assert len(found) == len(SPOTS) and KDTree(found).query(SPOTS)[0].max() < 0.3

    # In 2D, a dot is drawn on its spot, and only in its own plane.
    user.viewer.dims.ndisplay = 2
    ours.visible = False
    z, y, x = SPOTS[0] * (5, 1.46, 1.46)
    user.scene.go_to(y, x, z, width=40)
    assert user.colour_at(y, x).any() and not user.colour_at(y + 1.46, x).any()
    user.scene.go_to(y, x, z + 10)
    assert not user.colour_at(y, x).any()


def test_layers_give_their_round_and_channel_by_name(user, truth):
    for image, stack in truth.images.tiles[0].stacks.items():
        if image.round in "12" and image.channel in ("ch1", "DAPI"):
            name = f"round{image.round} {image.channel}"
            user.viewer.add_image(stack[0], name=name, scale=(200, 200), units="nm")
    assert not use_layers(user)
    images = user.session.snapshot.images
    assert (images.rounds, images.channels) == (("1", "2"), ("ch1",))
    assert images.pixel_um == pytest.approx(0.2) and len(images.with_role("nuclei")) == 2


@pytest.mark.parametrize(
    ("options", "message"), [({"scale": (2, 2)}, "differ in scale"), ({"rotate": 30}, "is turned")]
)
def test_layers_that_do_not_lie_alike_are_refused(user, options, message):
    user.viewer.add_image(np.ones((8, 8)), name="first")
    user.viewer.add_image(np.ones((8, 8)), name="second", **options)
    before = user.session.folder
    assert message in use_layers(user)
    assert user.session.folder == before
    user.dock.workflow.project_bar.dialog.reject()


@pytest.mark.parametrize("kind", ["labels", "shapes"])
def test_the_users_own_layer_becomes_the_cells(user, project, kind):
    boxes = np.array([[(10, 20), (20, 30)], [(30, 50), (44, 60)]])
    if kind == "shapes":
        user.viewer.add_shapes(list(boxes), shape_type="rectangle", name="mine", units="um")
    else:
        labels = np.zeros((100, 140), "u2")
        for label, ((top, left), (bottom, right)) in enumerate(2 * (boxes - (5, 10)), 1):
            labels[top : bottom + 1, left : right + 1] = label
        place = {"scale": (0.5, 0.5), "translate": (5, 10), "units": "um"}
        user.viewer.add_labels(labels, name="mine", **place)
    user.menu(user.dock.workflow.project_bar.masks_button, "mine")
    user.press(user.cards["assign"].run)
    assert user.states()["decode"] == user.states()["assign"] == "done"
    centres = napari_stx.open_project(project.folder).cells.obsm["spatial"][:, ::-1]
    np.testing.assert_allclose(centres, boxes.mean(1), atol=1.5)
