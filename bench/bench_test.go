//go:build linux

package main

import (
	"flag"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

var everyCase = flag.Bool("every-case", false, "run every case on small models, not one in three")

func TestCasesRunOnSmallModels(t *testing.T) {
	// Planning Kimi-K2 takes seconds at any setting.
	var names []string
	for i, c := range cases {
		if c.input.preset == "" && (*everyCase || i%3 == 0) {
			names = append(names, c.name)
		}
	}
	var out strings.Builder
	o := options{dir: t.TempDir(), pattern: regexp.MustCompile("^(" + strings.Join(names, "|") + ")$"), repeats: 1, small: true}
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

func TestRowGivesMediansAndMarksAMiss(t *testing.T) {
	r := &result{
		benchCase: benchCase{name: "case", target: copying},
		output:    fileSizes{"a": 1e9, "b": 2e9},
		needed:    2e9,
		ours:      []sample{{9 * time.Second, 10 << 20, 3e9, 3000}, {time: time.Second, peak: 30 << 20}, {time: 2 * time.Second}},
		cp:        []sample{{time: 2 * time.Second}, {time: time.Second}},
	}
	var out strings.Builder
	printResult(&out, r, false)
	if want := "| case | 3.0 GB | 2 | 2.00 s | 1.50 s | 0.75 | 0.8, missed | 30 MiB | 1.50 | 1.0 MB |\n"; out.String() != want {
		t.Errorf("got  %swant %s", &out, want)
	}
}
