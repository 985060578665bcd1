package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestSignalsStopARunThatResumes(t *testing.T) {
	synth := func(dst string, more ...string) *exec.Cmd {
		config := filepath.Join(t.TempDir(), "config.json")
		text := `{"model_type": "mixtral", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1000}`
		if err := os.WriteFile(config, []byte(text), 0o666); err != nil {
			t.Fatal(err)
		}
		return exec.CommandContext(t.Context(), "moeckpt", append([]string{"synth", dst, "--like", config, "--jobs", "1"}, more...)...)
	}
	checksums := func(cmd *exec.Cmd) []byte {
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		if output, err := exec.CommandContext(t.Context(), "moeckpt", "check", cmd.Args[2]).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		recorded, _ := os.ReadFile(filepath.Join(cmd.Args[2], "moeckpt.json"))
		return recorded
	}
	want := checksums(synth(filepath.Join(t.TempDir(), "whole")))

	for signal, code := range map[syscall.Signal]int{syscall.SIGINT: exitInterrupted, syscall.SIGTERM: exitInterrupted, syscall.SIGKILL: -1} {
		// A run may end before the signal reaches it; it is then tried again.
		for attempt := 0; ; attempt++ {
			dst := filepath.Join(t.TempDir(), "out")
			cmd, stderr := synth(dst), new(strings.Builder)
			cmd.Stderr = stderr
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			for deadline := time.Now().Add(time.Minute); !anyExists(dst+".partial/run.json", dst) && time.Now().Before(deadline); {
				time.Sleep(time.Millisecond)
			}
			_ = cmd.Process.Signal(signal)
			if _ = cmd.Wait(); anyExists(dst) && attempt < 10 {
				continue
			}
			if cmd.ProcessState.ExitCode() != code || code == exitInterrupted && !strings.Contains(stderr.String(), "--resume") {
				t.Fatalf("%v: %v: %s", signal, cmd.ProcessState, stderr)
			}
			if !bytes.Equal(checksums(synth(dst, "--resume")), want) {
				t.Errorf("%v: the resumed run wrote other bytes", signal)
			}
			break
		}
	}
}

func anyExists(paths ...string) bool {
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return true
		}
	}
	return false
}
