//! Runs every `quantize` command in the README and in `docs/`, each page from top to bottom.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use crate::Desk;

/// The names under which the pages call for data, and the digits file that stands in for each.
const STAND_INS: [(&str, &str); 3] = [
    ("calibration.npz", "calibration.npz"),
    ("samples.npz", "calibration.npz"),
    ("labelled.npz", "test.npz"),
];

/// The arguments of each `quantize` command in the page's shell blocks, up to any pipe.
fn commands(page: &str) -> Vec<String> {
    let page = page.replace("\\\n", " ");
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    (blocks.flat_map(str::lines))
        .filter_map(|line| line.strip_prefix("quantize ")?.split(" | ").next())
        .map(|arguments| arguments.replace('\'', ""))
        .collect()
}

/// A desk with all that the pages take for granted.
fn furnished(root: &Path) -> Desk {
    let desk = Desk::new();
    let digits = root.join("models/digits");
    for (name, source) in STAND_INS {
        desk.write(name, fs::read(digits.join(source)).unwrap());
    }
    for name in ["model.tflite", "calibration.npz", "test.npz", "labels.npy"] {
        desk.write(&format!("models/digits/{name}"), desk.read(name));
    }
    let mut random = fastrand::Rng::with_seed(0);
    for index in 0..20 {
        let photo = image::GrayImage::from_fn(12, 12, |_, _| [random.u8(..)].into());
        let mut file = Cursor::new(Vec::new());
        photo.write_to(&mut file, image::ImageFormat::Png).unwrap();
        desk.write(&format!("photos/{index}.png"), file.into_inner());
    }
    fs::create_dir_all(desk.path("fuzz/corpus/statistics")).unwrap();
    desk.run("model.tflite -o small.tflite --calibration calibration.npz --fast").success();
    desk
}

#[test]
fn every_documented_command_succeeds() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut count = 0;
    for page in pages.chain([root.join("README.md")]) {
        let desk = furnished(root);
        for arguments in commands(&fs::read_to_string(&page).unwrap()) {
            desk.run(&arguments).append_context("page", page.display().to_string()).success();
            count += 1;
        }
    }
    assert!(count >= 30, "only {count} commands were found");
}
