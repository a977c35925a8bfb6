//! `softhca completions`.

use crate::harness::Sandbox;

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    let script = r#"source <(softhca completions ' Bash')
        COMP_WORDS=(softhca "$@") COMP_CWORD=$#
        _softhca softhca "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    let bash = sandbox.command("bash").args(["-c", script, "bash"]);
    let complete = |words: &[&str]| bash.clone().args(words).succeeds().stdout;
    assert_eq!(complete(&["run", "--fab"]), "--fabric\n");
    assert_eq!(complete(&["port", "d"]), "down\n");
    // Not `service`, which is hidden.
    assert_eq!(complete(&["ser"]), "serve\n");
}

#[test]
fn an_unknown_shell_is_told_the_choices() {
    let sandbox = Sandbox::new();
    let output = sandbox.command("softhca").args(["completions", "csh"]).output();
    output.exits_with(2).stderr_has("bash, zsh, fish");
}
