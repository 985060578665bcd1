//go:build linux

package main

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/units"
)

func printHeading(out io.Writer, o options) {
	mode := "warm cache, no sync"
	if o.disk {
		mode = "cold cache, sync included"
	}
	fmt.Fprintf(out, "%d cores, %s, %s. Times are medians of %d runs of the whole process; memory is the highest peak.\n\n",
		runtime.GOMAXPROCS(0), o.dir, mode, o.repeats)
	printColumns(out, "Case", "Output", "Files", "moeckpt", "cp", "Speed / cp", "Target", "Memory", "Read / needed", "Mean read")
}

func printResult(out io.Writer, r *result, disk bool) {
	var cp, speed, target, amplification, meanRead string
	if len(r.cp) > 0 {
		ratio, want := medianSeconds(r.cp)/medianSeconds(r.ours), r.target
		if disk {
			want = toDisk
		}
		cp, speed, target = seconds(r.cp), fmt.Sprintf("%.2f", ratio), fmt.Sprint(want)
		if ratio < want {
			target += ", missed"
		}
	}
	if s := r.ours[0]; s.reads > 0 && !r.dryRun() {
		amplification, meanRead = fmt.Sprintf("%.2f", float64(s.readBytes)/float64(r.needed)), units.Bytes(s.readBytes/s.reads)
	}
	printRow(out, r.name, units.Bytes(r.output.bytes()), strconv.Itoa(len(r.output)),
		seconds(r.ours), cp, speed, target, mebibytes(r.ours), amplification, meanRead)
}

func printPeers(out io.Writer, results []*result) {
	results = slices.DeleteFunc(slices.Clone(results), func(r *result) bool { return len(r.peer) == 0 })
	if len(results) == 0 {
		return
	}
	fmt.Fprintln(out)
	printColumns(out, "Case", "Peer", "Time", "Times ours", "Memory", "Times ours")
	for _, r := range results {
		printRow(out, r.name, strings.Fields(r.script)[0],
			seconds(r.peer), fmt.Sprintf("%.1f", medianSeconds(r.peer)/medianSeconds(r.ours)),
			mebibytes(r.peer), fmt.Sprintf("%.0f", float64(highestPeak(r.peer))/float64(highestPeak(r.ours))))
	}
}

func printColumns(out io.Writer, names ...string) {
	printRow(out, names...)
	fmt.Fprintln(out, "|---|"+strings.Repeat("--:|", len(names)-1))
}

func printRow(out io.Writer, cells ...string) {
	fmt.Fprintln(out, "|", strings.Join(cells, " | "), "|")
}

func seconds(samples []sample) string   { return fmt.Sprintf("%.2f s", medianSeconds(samples)) }
func mebibytes(samples []sample) string { return fmt.Sprintf("%d MiB", highestPeak(samples)>>20) }

func medianSeconds(samples []sample) float64 {
	times := make([]float64, len(samples))
	for i, s := range samples {
		times[i] = s.time.Seconds()
	}
	slices.Sort(times)
	return (times[(len(times)-1)/2] + times[len(times)/2]) / 2
}

func highestPeak(samples []sample) (peak int64) {
	for _, s := range samples {
		peak = max(peak, s.peak)
	}
	return peak
}
