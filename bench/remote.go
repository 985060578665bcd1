//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/moeckpt/moeckpt/internal/store/hub/hubtest"
	"github.com/moeckpt/moeckpt/internal/store/s3/s3test"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/internal/units"
)

const (
	hubSource = "hf://org/model"
	s3Source  = s3test.Bucket + "/source"
	s3Output  = s3test.Bucket + "/output"
)

// A remoteCase is a command whose source or destination is one of the benchmark's own servers.
type remoteCase struct {
	name              string
	input             *input
	command, src, dst string
	// rclone is what follows "rclone copy" to move the source's bytes the same way, if it is to run.
	rclone string
}

var (
	fromTP8     = &input{model: qwen3, convert: toTP8}
	remoteCases = []remoteCase{
		{"hub:disk", fromHF, toDist, hubSource, outputDir, "hub: " + outputDir + " --files-from-raw files --no-traverse"},
		{"s3:disk", fromHF, toDist, s3Source, outputDir, "from:bucket/source " + outputDir},
		{"disk:s3", fromHF, toDist, sourceDir, s3Output, sourceDir + " to:bucket/output"},
		{"s3:s3", fromHF, toDist, s3Source, s3Output, "from:bucket/source to:bucket/output"},
		{"s3:s3:to-tp8", fromHF, toTP8, s3Source, s3Output, ""},
		{"s3:s3:to-32-ranks", fromHF, "convert --to megatron --tp 4 --pp 2 --ep 4 --etp 4", s3Source, s3Output, ""},
		{"s3:s3:from-tp8", fromTP8, toHF, s3Source, s3Output, ""},
		{"hub:disk:banded", fromScout, toFused, hubSource, outputDir, ""},
		{"hub:s3:banded", fromScout, toFused, hubSource, s3Output, ""},
		{"hub:inspect:kimi-k2", fromKimi, "inspect", hubSource, "", ""},
	}
)

// servers are a Hub and an S3 on loopback, which add 30 ms to every request.
type servers struct {
	storetest.Network
	hub *hubtest.Server
	s3  *s3test.Server
	// loaded is the input that the bucket holds.
	loaded *input
}

func (w *workspace) measureRemote(ctx context.Context, out io.Writer) error {
	s := &servers{Network: storetest.Network{Latency: 30 * time.Millisecond}}
	s.hub, s.s3 = hubtest.New(s.Wrap), s3test.New(s.Wrap)
	defer s.hub.Close()
	defer s.s3.Close()
	s.hub.Add("org/model", w.path(sourceDir))
	printColumns(out, "Case", "Time", "Memory", "Requests", "Fetched", "/ needed", "rclone", "Rate / rclone's")
	for _, c := range remoteCases {
		if w.pattern == nil || w.pattern.MatchString(c.name) {
			if err := w.measureRemoteCase(ctx, s, c, out); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	return nil
}

func (w *workspace) measureRemoteCase(ctx context.Context, s *servers, c remoteCase, out io.Writer) error {
	if err := w.serve(ctx, s, c); err != nil {
		return err
	}
	var ours, rclone []sample
	for range w.repeats {
		cmd := w.write(ctx, c.command, c.src, c.dst)
		if c.dst == "" {
			cmd = w.command(ctx, w.moeckpt, c.command, c.src)
		}
		one, err := w.observeRemote(s, cmd)
		if ours = append(ours, one); err == nil && c.rclone != "" && w.rclone != "" {
			program, flags, _ := strings.Cut(w.rclone, " ")
			one, err = w.observeRemote(s, w.command(ctx, program, "copy --config "+os.DevNull+" "+c.rclone+" "+flags))
			rclone = append(rclone, one)
		}
		if err != nil {
			return err
		}
	}
	row := []string{c.name, seconds(ours), mebibytes(ours), fmt.Sprint(ours[0].reads), units.Bytes(ours[0].readBytes), fmt.Sprintf("%.2f", float64(ours[0].readBytes)/float64(w.needed)), "", ""}
	if rclone != nil {
		row[6], row[7] = seconds(rclone), fmt.Sprintf("%.2f", medianSeconds(rclone)/medianSeconds(ours))
	}
	printRow(out, row...)
	return nil
}

// serve puts a case's input on its server.
func (w *workspace) serve(ctx context.Context, s *servers, c remoteCase) error {
	if err := w.prepare(ctx, c.input); err != nil {
		return err
	}
	files, err := listFiles(w.path(sourceDir))
	if err != nil {
		return err
	}
	if c.src == s3Source && s.loaded != c.input {
		s.loaded = c.input
		s.s3.Remove("")
		for name := range files {
			data, err := os.ReadFile(w.path(sourceDir, name))
			if err != nil {
				return err
			}
			s.s3.Put("source/"+name, data)
		}
	}
	return os.WriteFile(w.path("files"), []byte(strings.Join(slices.Sorted(maps.Keys(files)), "\n")), 0o666)
}

// observeRemote runs a command that can reach only the servers. It samples the peak of memory, since the
// one that the kernel reports begins at that of this process, which holds the bucket.
func (w *workspace) observeRemote(s *servers, cmd *exec.Cmd) (result sample, err error) {
	cmd.Env = []string{
		"HOME=" + w.dir, "HF_ENDPOINT=" + s.hub.Hub.URL,
		"RCLONE_CONFIG_HUB_TYPE=http", "RCLONE_CONFIG_HUB_URL=" + s.hub.Hub.URL + "/org/model/resolve/" + hubtest.Commit + "/",
		"RCLONE_CONFIG_FROM_TYPE=s3", "RCLONE_CONFIG_TO_TYPE=s3", "RCLONE_S3_PROVIDER=Other", "RCLONE_S3_ENDPOINT=" + s.s3.URL,
		"RCLONE_S3_ACCESS_KEY_ID=test", "RCLONE_S3_SECRET_ACCESS_KEY=testtest", "RCLONE_S3_LIST_VERSION=2", "RCLONE_S3_NO_CHECK_BUCKET=true",
	}
	for name, value := range s3test.Environment(s.s3.URL) {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	s.Requests.Store(0)
	s.Sent.Store(0)
	start := time.Now()
	_, err = outputWhile(cmd, func() {
		for status := fmt.Sprint("/proc/", cmd.Process.Pid, "/status"); ; time.Sleep(10 * time.Millisecond) {
			counts := procCounts(status)
			if result.peak = max(result.peak, counts["VmHWM"]<<10, counts["VmRSS"]<<10); counts["VmRSS"] == 0 {
				return
			}
		}
	})
	result.time, result.reads, result.readBytes = time.Since(start), s.Requests.Load(), s.Sent.Load()
	s.s3.Remove("output/")
	return result, errors.Join(err, w.remove(outputDir))
}
