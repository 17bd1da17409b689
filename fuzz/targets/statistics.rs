#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(tflite_quantize::hardening::statistics(bytes)));
