use std::process::Stdio;

use crate::Desk;

#[test]
fn an_input_is_never_overwritten() {
    let desk = Desk::new();
    let check = "check model.tflite model.tflite --data test.npz";
    desk.says("run model.tflite --data test.npz -o ./test.npz", 2, "would overwrite");
    desk.says(&format!("{check} --report model.tflite"), 2, "would overwrite");
    desk.says(&format!("{check} --report both --junit both"), 2, "would overwrite");
    desk.write("samples/a.npz", desk.read("test.npz"));
    desk.says("run model.tflite --data samples -o samples/a.npz", 2, "would overwrite");
    desk.says("model.tflite -o new --report samples/../new", 2, "would overwrite");
    desk.run("model.tflite --calibration samples --fast -o samples/small.tflite").success();
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let desk = Desk::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = desk.command("inspect model.tflite");
    let done = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(done.status.success() && done.stderr.is_empty(), "{done:?}");
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let desk = Desk::new();
    desk.edit_model("model.tflite", b"scores", b"\x1b[2J\xc2\x9b");
    let jobs =
        ["inspect", "run --data test.npz -o out.npz", "check --random 1 --layers model.tflite"];
    for job in jobs.into_iter().flat_map(|job| [job.to_owned(), format!("{job} --json")]) {
        let done = desk.run(&format!("{job} model.tflite")).success();
        let text = String::from_utf8_lossy(&done.get_output().stdout);
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\u{9b}']), "{job}: {text:?}");
    }
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        Desk::new().says(&format!("completions {shell}"), 0, "inspect");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error() {
    Desk::new().says("run model.tflite --data test.npz -o /dev/full", 2, "cannot write /dev/full");
}

#[cfg(unix)]
#[test]
fn an_interrupt_leaves_the_old_output() {
    use std::process::Command;

    let desk = Desk::new();
    desk.write("out.npz", "old");
    assert!(Command::new("mkfifo").arg(desk.path("pipe")).status().unwrap().success());
    let mut job = desk.command("run model.tflite --data pipe -o out.npz").spawn().unwrap();
    // Opening waits for the job to open its end, by when it handles signals.
    let _pipe = std::fs::File::create(desk.path("pipe")).unwrap();
    let signal = Command::new("sh").args(["-c", &format!("kill -INT {}", job.id())]).status();
    assert!(signal.unwrap().success());
    assert_eq!(job.wait().unwrap().code(), Some(130));
    assert_eq!(desk.read("out.npz"), b"old");
}
