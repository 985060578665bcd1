//go:build linux

package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A sample is what one run took.
type sample struct {
	time time.Duration
	// peak is resident memory, in bytes.
	peak             int64
	readBytes, reads int64
	// space is what the output took of its file system, under -disk.
	space int64
	// loopSeconds is the time of a bare loop without the start and end of its process.
	loopSeconds float64
}

// output runs a command. Its error quotes what the command complained of.
func output(cmd *exec.Cmd) ([]byte, error) {
	return outputWhile(cmd, func() {})
}

func outputWhile(cmd *exec.Cmd, started func()) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout = &stdout
	if cmd.Stderr == nil {
		cmd.Stderr = &stderr
	}
	err := cmd.Start()
	if err == nil {
		started()
		err = cmd.Wait()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(append(stdout.Bytes(), stderr.Bytes()...)))
	}
	return stdout.Bytes(), nil
}

// observeReads measures a command of one process. The kernel adds a child's I/O counts to its
// parent's when it is reaped, so the difference in ours is the command's.
func observeReads(cmd *exec.Cmd) (sample, error) {
	before, start := procCounts("/proc/self/io"), time.Now()
	if _, err := output(cmd); err != nil {
		return sample{}, err
	}
	elapsed, after := time.Since(start), procCounts("/proc/self/io")
	return sample{time: elapsed, peak: maxResident(cmd), readBytes: after["rchar"] - before["rchar"], reads: after["syscr"] - before["syscr"]}, nil
}

// observeMemory returns the peak memory of a command and its descendants together. The kernel
// keeps only the peak of the largest, so the sum is sampled.
func observeMemory(cmd *exec.Cmd) (int64, error) {
	done, sampled := make(chan struct{}), make(chan int64, 1)
	_, err := outputWhile(cmd, func() {
		go func() {
			var peak int64
			for {
				select {
				case <-done:
					sampled <- peak
					return
				case <-time.After(250 * time.Millisecond):
					peak = max(peak, treeMemory(strconv.Itoa(cmd.Process.Pid)))
				}
			}
		}()
	})
	close(done)
	if err != nil {
		return 0, err
	}
	return max(<-sampled, maxResident(cmd)), nil
}

func maxResident(cmd *exec.Cmd) int64 {
	return cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10
}

// treeMemory sums proportional set sizes, so that a page shared by several processes counts once.
func treeMemory(pid string) int64 {
	total := procCounts("/proc/" + pid + "/smaps_rollup")["Pss"] << 10
	stats, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, path := range stats {
		if strconv.FormatInt(procCounts(path)["PPid"], 10) == pid {
			total += treeMemory(filepath.Base(filepath.Dir(path)))
		}
	}
	return total
}

// procCounts reads the "name: number" lines of a file in /proc. A process that has gone has none.
func procCounts(path string) map[string]int64 {
	text, _ := os.ReadFile(path)
	counts := map[string]int64{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 {
			counts[strings.TrimSuffix(fields[0], ":")], _ = strconv.ParseInt(fields[1], 10, 64)
		}
	}
	return counts
}
