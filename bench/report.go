//go:build linux

package main

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/units"
)

func printHeading(out io.Writer, o options) {
	mode := "warm cache, no sync"
	if o.disk {
		mode = "cold cache, sync included"
	}
	fmt.Fprintf(out, "%d cores, device %s, %s, %s. Times are medians of %d runs of the whole process; memory is the highest peak.\n\n",
		runtime.GOMAXPROCS(0), o.device, o.dir, mode, o.repeats)
	columns := []string{"Case", "Size", "Time", "GB/s", "Baseline", "Its time", "Speed / its", "Target", "Memory", "Read / needed", "Mean read"}
	if o.disk {
		columns = append(columns, "New space")
	}
	printColumns(out, columns...)
}

func printResult(out io.Writer, r *result, o options) {
	printRuns(out, r.name, r.ours, r, o)
	for i, v := range o.variants {
		printRuns(out, r.name+" with "+v.text, r.variants[i], r, o)
	}
}

func printRuns(out io.Writer, name string, runs []sample, r *result, o options) {
	var rate, baseTime, speed, target, amplification, meanRead string
	if len(r.base) > 0 {
		ratio, want := medianSeconds(r.base)/medianSeconds(runs), r.target
		if o.disk && (r.baseline == cpOutput || r.baseline == cpSource) {
			want = toDisk
		}
		baseTime, speed, target = seconds(r.base), fmt.Sprintf("%.2f", ratio), fmt.Sprintf("%.2g", want)
		if ratio < want {
			target += ", missed"
		}
		if loop := median(r.base, func(s sample) float64 { return s.loopSeconds }); loop > 0 {
			baseTime += fmt.Sprintf(" (%.2f)", loop)
		}
	}
	if !r.dryRun() {
		rate = fmt.Sprintf("%.1f", float64(r.size)/1e9/medianSeconds(runs))
	}
	if s := runs[0]; s.reads > 0 && !r.dryRun() {
		amplification, meanRead = fmt.Sprintf("%.2f", float64(s.readBytes)/float64(r.needed)), units.Bytes(s.readBytes/s.reads)
	}
	against := string(r.baseline)
	if r.baseline == bareRead && o.device == "cuda" {
		against = "upload loop"
	}
	row := []string{name, units.Bytes(r.size), seconds(runs), rate, against, baseTime, speed, target, mebibytes(runs), amplification, meanRead}
	if o.disk {
		row = append(row, units.Bytes(int64(median(runs, func(s sample) float64 { return float64(s.space) }))))
	}
	printRow(out, row...)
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
	return median(samples, func(s sample) float64 { return s.time.Seconds() })
}

func median(samples []sample, of func(sample) float64) float64 {
	times := make([]float64, len(samples))
	for i, s := range samples {
		times[i] = of(s)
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
