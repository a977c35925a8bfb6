//! The cases of `tests/c`, as `cases::FILE::CASE::MODE`.

use std::fs;

use crate::harness::source_dir;

softhca_cases::declare!(modes);

#[test]
fn each_case_that_runs_elsewhere_is_named_by_a_test() {
    let files = fs::read_dir(source_dir().join("tests/suite")).unwrap();
    let text: String = files.flat_map(|file| fs::read_to_string(file.unwrap().path())).collect();
    let words: Vec<_> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let unnamed = softhca_cases::ELSEWHERE.iter().filter(|case| !words.contains(case));
    assert_eq!(unnamed.copied().collect::<Vec<_>>(), [""; 0], "cases never run");
}
