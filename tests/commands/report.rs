use std::process::Command;

use tflite_quantize::{
    CheckOptions, Data, FloatOperator, ModelFile, Report, TensorHistogram, check,
};

use crate::Desk;

const HOSTILE: &str = "</script><script>document.title='broken'</script><img src=x>";

#[test]
fn a_missed_gate_still_gets_its_page() {
    let desk = Desk::new();
    desk.damage_model("damaged.tflite");
    desk.run("check model.tflite damaged.tflite --data test.npz --min-sqnr 60 --report page.html")
        .code(1);
    let page = String::from_utf8(desk.read("page.html")).unwrap();
    assert!(page.contains(r#""passed":false"#) && page.contains(r#""own_sqnr_db":"#));
}

/// A report with every section, and 2,000 layers of which the worst has a hostile name.
fn large_report(desk: &Desk) -> Report {
    desk.damage_model("damaged.tflite");
    let [float, damaged] =
        ["model.tflite", "damaged.tflite"].map(|f| ModelFile::open(desk.path(f)).unwrap());
    let data = Data::new().path(desk.path("test.npz"));
    let options = CheckOptions { layers: true, ..Default::default() };
    let mut found = check(&float, &damaged, &data, &options, &()).unwrap();
    let mut report = Report::new(&float, &damaged).unwrap();
    let score = found.layers[0].clone();
    let cost = report.layers[0].clone();
    found.layers = vec![score; 2000];
    report.layers = vec![cost; 2000];
    let bell: Vec<_> =
        (-100..100).map(|x| (1e5 * (-f64::from(x * x) / 800.0).exp()).floor()).collect();
    let mut random = fastrand::Rng::with_seed(0);
    for (index, (score, cost)) in found.layers.iter_mut().zip(&mut report.layers).enumerate() {
        let name = if index == 700 { HOSTILE.to_owned() } else { format!("block_{index}/conv") };
        score.own_sqnr_db = if index == 700 { 5.0 } else { 35.0 + 15.0 * random.f64() };
        score.accumulated_sqnr_db = if index < 700 { 30.0 } else { 5.0 } + random.f64();
        score.name = name.clone();
        cost.name = name.clone();
        cost.bytes.0 = random.u64(1..99_999);
        report.histograms.push(TensorHistogram::new(&name, [-4.0, 4.0], &bell, [-2.5, 3.0]));
        let operator = "LOG".to_owned();
        let reason = HOSTILE.to_owned();
        report.float_operators.push(FloatOperator { name, operator, reason });
    }
    report.title = HOSTILE.into();
    report.warnings = vec![HOSTILE.into()];
    report.check = Some(found);
    report
}

/// Runs `report.js` in the page. The browser is `$CHROMIUM`, or else `chromium` on the path.
#[test]
#[ignore = "needs Chromium"]
fn the_page_works_in_a_browser() {
    let desk = Desk::new();
    let script = format!("<script>{}</script></body>", include_str!("report.js"));
    desk.write("page.html", large_report(&desk).to_html().replace("</body>", &script));
    let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --dump-dom";
    browser.args(flags.split_whitespace());
    // Chromium's sandbox refuses to start as root, as in containers.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&desk.path("page.html").metadata().unwrap()) == 0 {
        browser.arg("--no-sandbox");
    }
    browser.arg(format!("--user-data-dir={}", desk.path("profile").display()));
    let done = browser.arg(desk.path("page.html")).output().expect("Chromium should start");
    let page = String::from_utf8_lossy(&done.stdout);
    let outcome = page.split("data-outcome=\"").nth(1).and_then(|rest| rest.split('"').next());
    assert_eq!(outcome, Some("passed"), "{}", String::from_utf8_lossy(&done.stderr));
}
