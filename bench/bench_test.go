//go:build linux

package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
)

var everyCase = flag.Bool("every-case", false, "run every case on small models, not one in five")

// The bare loops run in a child, which here is this binary.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == loopCommand {
		main()
	}
	m.Run()
}

func TestCasesRunOnSmallModels(t *testing.T) {
	// Planning Kimi-K2 takes seconds at any setting.
	var names []string
	for i, c := range allCases() {
		if c.input.preset == "" && (*everyCase || i%5 == 0) {
			names = append(names, c.name)
		}
	}
	var out strings.Builder
	o := options{device: "cpu", dir: t.TempDir(), pattern: regexp.MustCompile("^(" + strings.Join(names, "|") + ")$"), repeats: 1, small: true}
	if err := run(t.Context(), o, &out); err != nil {
		t.Fatal(err)
	}
	for _, name := range names {
		if !strings.Contains(out.String(), "\n| "+name+" |") {
			t.Errorf("no row for %s in:\n%s", name, &out)
		}
	}
	if left, _ := os.ReadDir(o.dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestReadsAndMemoryAreTheCommands(t *testing.T) {
	s, err := observeReads(exec.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=2", "iflag=fullblock"))
	if err != nil {
		t.Fatal(err)
	}
	if s.peak < 100<<20 {
		t.Errorf("peak = %d, but the buffer alone has 100 MiB", s.peak)
	}
	if s.reads > 0 && s.readBytes>>20 != 200 { // Some kernels do not count reads.
		t.Errorf("read %d bytes, want 200 MiB", s.readBytes)
	}
}

func TestCopyLoopWritesEachByteOnce(t *testing.T) {
	src, dst := t.TempDir(), filepath.Join(t.TempDir(), "out")
	var want []byte
	for i, size := range []int{0, 1, 64, 1000} {
		data := make([]byte, size)
		for j := range data {
			data[j] = byte(i + j)
		}
		must.OK(t, os.WriteFile(filepath.Join(src, fmt.Sprint(i)), data, 0o666))
		want = append(want, data...)
	}
	must.OK(t, runLoop([]string{"-chunk", "64", "copy", src, dst}, io.Discard))
	var got []byte
	for i := range outputFiles {
		got = append(got, must.Get(os.ReadFile(filepath.Join(dst, fmt.Sprint(i))))...)
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("wrote %d bytes, which are not the source's %d", len(got), len(want))
	}
}

func TestVariantChangesTheCommand(t *testing.T) {
	cmd := must.Get(parseVariant("A=1 /bin/other --jobs=8")).apply(exec.Command("/bin/moeckpt", "verify"))
	if got := cmd.String(); got != "/bin/other verify --jobs=8" || !slices.Contains(cmd.Env, "A=1") {
		t.Errorf("got %s, with A=1: %v", got, slices.Contains(cmd.Env, "A=1"))
	}
}

func TestRowGivesMediansAndMarksAMiss(t *testing.T) {
	r := &result{
		benchCase: benchCase{name: "case", goal: copying},
		size:      3e9,
		needed:    2e9,
		ours:      []sample{{time: 9 * time.Second, peak: 10 << 20, readBytes: 3e9, reads: 3000}, {time: time.Second, peak: 30 << 20}, {time: 2 * time.Second}},
		base:      []sample{{time: 2 * time.Second}, {time: time.Second}},
	}
	var out strings.Builder
	printResult(&out, r, options{})
	if want := "| case | 3.0 GB | 2.00 s | 1.5 | cp of the output | 1.50 s | 0.75 | 0.8, missed | 30 MiB | 1.50 | 1.0 MB |\n"; out.String() != want {
		t.Errorf("got  %swant %s", &out, want)
	}
}
