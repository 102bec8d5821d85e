from dataclasses import replace

import pytest

from detfs import dataset_from_memory
from detfs.prompts import examples
from detfs.ui.annotations import BoxAnnotation

FIRST, SECOND, THIRD = (f"picture_{index}.png" for index in range(3))
BOX = (10, 20, 60, 70)


@pytest.fixture
def search_name(start_session, add_box, monkeypatch):
    """Searches for "burr", which is at BOX in the first `match_count` images that are passed."""

    def search(match_count):
        def find_examples(model, paths, *, names, labels):
            dataset = dataset_from_memory(paths, [[BOX]] * len(paths), [names] * len(paths))
            return examples.Examples(replace(dataset, images=dataset.images[:match_count]), [])

        monkeypatch.setattr(examples, "find_examples", find_examples)
        add_box(session := start_session(), FIRST, "dent")
        session.start_name_search("burr")
        session.search_task.join()
        return session

    return search


def test_name_search_suggests_boxes_in_untouched_images_and_learns_nothing(search_name):
    session = search_name(match_count=1)

    assert session.search_task.status.message == "burr: 1 to review, in 1 image."
    image = session.label_store.get_annotations(SECOND)
    assert image.annotations == (BoxAnnotation(BOX, "unreviewed", "burr"),)
    assert session.preview_store.get_detector().classes == ["dent"]


def test_name_search_reports_name_without_match(search_name):
    session = search_name(match_count=0)

    assert session.search_task.status.message.startswith("Nothing resembles 'burr'")
    assert list(session.label_store.labels.images) == [FIRST]
