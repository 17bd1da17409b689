"""Train the digits classifier, and write it and its samples beside this script.

Needs `pip install tensorflow scikit-learn`, and takes well under a minute on one core.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
TEST_SAMPLES = 400
CALIBRATION_SAMPLES = 200


def network() -> keras.Model:
    """A small CNN with the layers of a mobile one: a residual, depthwise-separable block."""
    image = keras.Input((8, 8, 1), name="image")
    stem = layers.Conv2D(16, 3, padding="same", activation="relu", name="stem")(image)
    x = layers.DepthwiseConv2D(3, padding="same", activation="relu6", name="depthwise")(stem)
    x = layers.Conv2D(16, 1, name="pointwise")(x)
    x = layers.Add(name="residual")([stem, x])
    x = layers.Conv2D(32, 3, padding="same", activation="relu", name="conv")(x)
    x = layers.MaxPooling2D(name="pool")(x)
    x = layers.Dense(64, activation="relu", name="hidden")(layers.Flatten(name="flatten")(x))
    scores = layers.Dense(10, activation="softmax", name="scores")(x)
    return keras.Model(image, scores, name="digits")


def convert(model: keras.Model) -> bytes:
    """The model as a float .tflite file that takes one `image` and returns its `scores`."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serving_default",
        lambda image: {"scores": model(image)},
        input_signature=[tf.TensorSpec((1, 8, 8, 1), tf.float32, name="image")],
    )
    with tempfile.TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        return bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())


def main() -> None:
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    test, train = order[:TEST_SAMPLES], order[TEST_SAMPLES:]

    model = network()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images[train], labels[train], epochs=12, verbose=0)
    _, accuracy = model.evaluate(images[test], labels[test], verbose=0)
    print(f"test accuracy: {accuracy:.2%}")

    (HERE / "model.tflite").write_bytes(convert(model))
    np.savez_compressed(HERE / "calibration.npz", image=images[train[:CALIBRATION_SAMPLES], None])
    np.savez_compressed(HERE / "test.npz", image=images[test, None])
    np.save(HERE / "labels.npy", labels[test].astype(np.uint8))


if __name__ == "__main__":
    main()
