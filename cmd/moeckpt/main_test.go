package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/store/hub/hubtest"
	"github.com/moeckpt/moeckpt/internal/store/s3/s3test"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

func TestMain(m *testing.M) {
	testscript.Main(fixtures.Thrifty{M: m}, map[string]func(){"moeckpt": main, "buggy": buggyMain})
}

func TestScripts(t *testing.T) {
	root := t.TempDir()
	for _, topic := range []string{"dense", "fsdp", "hf", "lora", "quantised", "megatron", "mindspeed", "nanotron", "tp", "tp2d", "trained"} {
		if err := os.Symlink(fixtures.Path(t, topic), filepath.Join(root, topic)); err != nil {
			t.Fatal(err)
		}
	}
	hub := hubtest.New(new(storetest.Network).Wrap)
	t.Cleanup(hub.Close)
	hub.Add("org/qwen", fixtures.Path(t, "hf/qwen3_moe"))
	hub.Add("gated/qwen", fixtures.Path(t, "hf/qwen3_moe"))
	objects := s3test.New(new(storetest.Network).Wrap)
	t.Cleanup(objects.Close)
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("FIXTURES", root)
			env.Setenv("QWEN", filepath.Join(root, "hf/qwen3_moe"))
			env.Setenv("HF_ENDPOINT", hub.Hub.URL)
			for name, value := range s3test.Environment(objects.URL) {
				env.Setenv(name, value)
			}
			env.Setenv("CUDA_VISIBLE_DEVICES", "")
			env.Setenv("GOGC", os.Getenv("GOGC"))
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "copy": copyTree, "flip": flip, "cut": cut, "json": isJSON},
	})
}

// exits CODE ARGS... runs moeckpt and requires an exit code.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	code := 0
	if err := ts.Exec("moeckpt", args[1:]...); err != nil {
		code = -1
		if exit, ok := err.(*exec.ExitError); ok { //nolint:errorlint // Exec does not wrap
			code = exit.ExitCode()
		}
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

// copy FROM TO makes a writable copy of a directory.
func copyTree(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.CopyFS(ts.MkAbs(args[1]), os.DirFS(ts.MkAbs(args[0]))))
}

// flip FILE changes a bit of a weight: one that lies three fifths of the way through.
func flip(ts *testscript.TestScript, _ bool, args []string) {
	data := []byte(ts.ReadFile(args[0]))
	data[len(data)*3/5] ^= 0x10
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), data, 0o666))
}

// cut FILE removes a file's second half.
func cut(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.Truncate(ts.MkAbs(args[0]), int64(len(ts.ReadFile(args[0]))/2)))
}

// json requires standard output to be one JSON document.
func isJSON(ts *testscript.TestScript, _ bool, _ []string) {
	if !json.Valid([]byte(ts.ReadFile("stdout"))) {
		ts.Fatalf("standard output is not one JSON document")
	}
}

// runAll runs shell lines, in order, in a new directory that has the repository's docs and testdata.
func runAll(t *testing.T, lines []string) {
	dir := t.TempDir()
	for _, name := range []string{"testdata", "docs"} {
		target, _ := filepath.Abs(filepath.Join("../..", name))
		if err := os.Symlink(target, filepath.Join(dir, name)); err != nil {
			t.Fatal(err)
		}
	}
	for _, line := range lines {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", line)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GORACE=atexit_sleep_ms=0")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", line, err, output)
		}
	}
}

func TestCommandsInTheManual(t *testing.T) {
	pages, _ := filepath.Glob("../../docs/*.md")
	block, total := regexp.MustCompile("(?s)```sh\n(.*?)```"), 0
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		var lines []string
		for _, match := range block.FindAllSubmatch(bytes.ReplaceAll(text, []byte("\\\n"), nil), -1) {
			for line := range strings.Lines(string(match[1])) {
				if line = strings.TrimPrefix(line, "go run ./cmd/"); strings.HasPrefix(line, "moeckpt ") {
					lines = append(lines, line)
				}
			}
		}
		total += len(lines)
		t.Run(filepath.Base(page), func(t *testing.T) {
			t.Parallel()
			runAll(t, lines)
		})
	}
	if total == 0 {
		t.Error("the manual shows no command")
	}
}

func TestExamplesInTheHelp(t *testing.T) {
	root := newRoot(&terminal{})
	lines, seen := []string{}, map[string]bool{}
	for _, cmd := range append(root.Commands(), root) {
		if cmd.Example == "" {
			t.Errorf("%s has no example", cmd.Name())
		}
	}
	examples := root.Example
	for _, cmd := range root.Commands() {
		examples += "\n" + cmd.Example
	}
	for line := range strings.SplitSeq(examples, "\n") {
		if !seen[line] {
			seen[line], lines = true, append(lines, line)
		}
	}
	runAll(t, lines)
}

func TestPrintable(t *testing.T) {
	if got, want := printable("é \x1b[2J\n\t\u202e\xff"), `é \x1b[2J\n\t\u202e`+"\uFFFD"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestJSONIsPrintable(t *testing.T) {
	const name = "é\u009b\u202e\U000e0041\n"
	var out strings.Builder
	var back []string
	if err := errors.Join((&terminal{out: &out}).writeJSON([]string{name}), json.Unmarshal([]byte(out.String()), &back)); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(out.String(), `"é\u009b\u202e\udb40\udc41\n"`) || back[0] != name {
		t.Errorf("got %q", out.String())
	}
}
