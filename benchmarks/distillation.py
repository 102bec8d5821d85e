"""AP and speed of distilled students, against their teachers and YOLO26n.

A teacher learns ten boxes of each class. Its student gets the set's images that are not in the
validation split, without their labels.
"""

import argparse
import time
from pathlib import Path

from protocols import Protocol, build_parser, evaluate_detector, print_case_table
from yolo_baseline import Predictor, build_yolo_predictors, measure_cpu_milliseconds

from detfs import Detector
from detfs.data.images import find_images
from detfs.settings import STUDENT_STEPS

FIXED_SCENE_SETS = ("neudet", "bccd", "pcb", "uodd")
TIMED_IMAGE_COUNT = 10


def load_teacher(protocol: Protocol, seed: int) -> Detector:
    path = protocol.work_directory / f"{protocol.name}_seed{seed}_teacher.safetensors"
    if not path.exists():
        protocol.learn_detector(protocol.read_supports(seed), seed).save(path)
    return Detector.load(path)


def measure_student(
    protocol: Protocol, seed: int, arguments: argparse.Namespace
) -> dict[str, float]:
    teacher, ground_truth = load_teacher(protocol, seed), protocol.read_labels("val")
    validation_paths = [Path(str(image.source)).resolve() for image in ground_truth.images]
    all_paths = {path.resolve() for path in find_images([protocol.image_directory])}
    paths = sorted(all_paths.difference(validation_paths))
    start = time.process_time()
    student = teacher.distill(paths, steps=arguments.steps, seed=seed)
    cpu_minutes = (time.process_time() - start) / 60
    student_path = protocol.work_directory / f"{protocol.name}_seed{seed}_student.safetensors"
    student.save(student_path)
    teacher_ap, student_ap = (evaluate_detector(d, ground_truth).ap for d in (teacher, student))
    predictors: dict[str, Predictor] = {
        "Student": student.predict,
        **build_yolo_predictors(student.model.runtime),
    }
    milliseconds = measure_cpu_milliseconds(predictors, validation_paths[:TIMED_IMAGE_COUNT])
    return {
        "Images": len(paths),
        "CPU minutes": cpu_minutes,
        "Teacher AP": teacher_ap,
        "Student AP": student_ap,
        "% of the teacher": 100 * student_ap / teacher_ap,
        **{f"{name}, CPU ms": value for name, value in milliseconds.items()},
    }


def main() -> None:
    parser = build_parser(__doc__, cases=FIXED_SCENE_SETS)
    parser.add_argument("--steps", type=int, default=STUDENT_STEPS)
    print_case_table("Set", measure_student, parser.parse_args())


if __name__ == "__main__":
    main()
