use std::io::Cursor;

use crate::Desk;

/// The pixels of a small picture, each seed's different.
fn pixels(seed: u8) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed.into());
    (0..64).map(|_| random.u8(..)).collect()
}

fn reals(seed: u8) -> Vec<f32> {
    pixels(seed).into_iter().map(|pixel| f32::from(pixel) / 255.0).collect()
}

fn npy(descr: &str, fortran: bool, shape: &str, elements: &[u8]) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape})}}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements]
        .concat()
}

fn floats(shape: &str, values: &[f32]) -> Vec<u8> {
    npy("<f4", false, shape, bytemuck::cast_slice(values))
}

fn picture(seed: u8, format: image::ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image::GrayImage::from_raw(8, 8, pixels(seed)).unwrap().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn outputs(desk: &Desk, data: &str) -> Vec<u8> {
    desk.run(&format!("run model.tflite -o out.npz --data {data}")).success();
    desk.read("out.npz")
}

#[test]
fn every_format_gives_the_same_outputs() {
    let desk = Desk::new();
    let all = [0, 1, 2].map(reals).concat();
    desk.write("plain.npy", floats("3, 8, 8, 1", &all));
    let columns = (0..all.len()).map(|at| all[at % 3 * 64 + at / 3]);
    let wide: Vec<_> = columns.flat_map(|x| f64::from(x).to_be_bytes()).collect();
    desk.write("odd.npy", npy(">f8", true, "3, 64", &wide));
    desk.write("bytes.npy", npy("|u1", false, "3, 8, 8", &[0, 1, 2].map(pixels).concat()));
    desk.write("raw.bin", bytemuck::cast_slice(&all));
    let row =
        |seed| reals(seed).iter().map(|x| format!("{x};").replace('.', ",")).collect::<String>();
    desk.write("rows.csv", format!("\u{feff}Digits\r\n{}", [0, 1, 2].map(row).join("\r\n\r\n")));
    for (seed, name) in (0..).zip(["2.PNG", "10.bmp", "deep/er/11.webp"]) {
        let format = image::ImageFormat::from_path(name).unwrap();
        desk.write(&format!("photos/{name}"), picture(seed, format));
        desk.write(&format!("arrays/{seed}.npy"), floats("8, 8", &reals(seed)));
    }
    desk.write("photos/.DS_Store", "");
    desk.write("photos/notes.txt", "");
    let expected = outputs(&desk, "plain.npy");
    let sources = [
        "odd.npy",
        "image=arrays",
        "raw.bin",
        "rows.csv",
        "photos --normalize 0..1",
        "bytes.npy --normalize 0..1",
    ];
    for data in sources {
        assert!(outputs(&desk, data) == expected, "{data}");
    }
}

#[test]
fn samples_are_spread_evenly() {
    let desk = Desk::new();
    desk.write("all.npy", floats("6, 64", &[0, 1, 2, 3, 4, 5].map(reals).concat()));
    desk.write("even.npy", floats("3, 64", &[0, 2, 4].map(reals).concat()));
    assert!(outputs(&desk, "all.npy --samples 3") == outputs(&desk, "even.npy"));
}

#[test]
fn class_folders_give_labels() {
    let desk = Desk::new();
    for digit in 0..10 {
        desk.write(&format!("photos/{digit}/same.jpg"), picture(0, image::ImageFormat::Jpeg));
    }
    let found = desk.json("check model.tflite model.tflite --data photos --normalize 0..1");
    assert_eq!(found["outputs"][0]["accuracy"]["reference"], 10.0);
}

#[test]
fn bad_samples_are_named() {
    let desk = Desk::new();
    let spoilt = |factor: f32| {
        let second = reals(1).iter().map(|x| factor * x).collect();
        floats("3, 64", &[reals(0), second, reals(2)].concat())
    };
    desk.write("nan.npy", spoilt(f32::NAN));
    desk.write("loud.npy", spoilt(255.0));
    desk.write("wide.npy", floats("1, 4, 16", &reals(0)));
    desk.write("short.bin", [0; 100]);
    desk.write("fine.png", picture(0, image::ImageFormat::Png));
    desk.write("cut.png", &desk.read("fine.png")[..60]);
    let jpeg = picture(0, image::ImageFormat::Jpeg);
    desk.write("cut.jpg", &jpeg[..jpeg.len() - 20]);
    desk.write("word.wav", "RIFF");
    let mut vast = picture(0, image::ImageFormat::Bmp);
    vast[18..26].copy_from_slice(bytemuck::cast_slice(&[30_000_u32; 2]));
    desk.write("vast.bmp", vast);
    let cases = [
        ("nan.npy", 2, "sample 1 of nan.npy"),
        ("loud.npy", 0, "sample 1 of loud.npy is scaled unlike the rest"),
        ("wide.npy", 2, "[1, 4, 16]"),
        ("short.bin", 2, "256 bytes a sample"),
        ("fine.png", 2, "give --normalize"),
        ("cut.png --normalize 0..1", 2, "cut.png: the image cannot be decoded"),
        ("cut.jpg --normalize 0..1", 2, "cut.jpg: the image is truncated"),
        ("vast.bmp --normalize 0..1", 2, "the limit is"),
        ("word.wav", 2, "not a waveform"),
        ("test.npz --normalize imagenet", 0, "used as they are"),
        ("other=test.npz", 2, "`other` is not among"),
    ];
    for (data, status, words) in cases {
        desk.says(&format!("run model.tflite -o out.npz --data {data}"), status, words);
    }
}
