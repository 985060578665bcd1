package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/layouts"
)

// summary shows the outcome of a command that writes. One that failed its verification has both.
func (t *terminal) summary(s *moeckpt.Summary, err error) error {
	if s == nil {
		return err
	}
	return errors.Join(err, t.result(s, func(w io.Writer) error {
		if !t.quiet || err != nil || s.DryRun {
			return writeSummary(w, s)
		}
		if report := s.Verification; report != nil {
			for _, warning := range report.Warnings {
				t.warn(warning)
			}
			if len(report.NotShown) > 0 {
				t.warn("the verification is incomplete: " + strings.TrimPrefix(report.Verdict, "OK: "))
			}
		}
		return nil
	}))
}

func writeSummary(w io.Writer, s *moeckpt.Summary) error {
	if s.DryRun {
		if err := writeListings(w, s); err != nil {
			return err
		}
	}
	t := newTable(w)
	if s.Source != nil {
		t.row("source", describe(*s.Source))
	}
	t.row("output", describe(s.Destination))
	if s.GPUs > 1 {
		t.row("grid needs", describeGPUs(s.GPUs, s.Destination.Grid))
	}
	for _, edit := range s.Edits {
		t.row("edit", edit)
	}
	if len(s.Carried) > 0 {
		t.row("carried", display.Count(len(s.Carried), "tensor")+": "+some(s.Carried))
	}
	if s.Training != nil {
		t.row("training state", describeTraining(s.Training))
	}
	writeOmissions(t, "left out", s.Omitted)
	writeRounding(t, s.Rounding)
	size := fmt.Sprintf("%s, %s", display.Count(len(s.Files), "file"), units.Bytes(s.Bytes))
	speed := fmt.Sprintf("in %.2f s (%s/s)", s.Seconds, units.Bytes(int64(float64(s.Written)/max(s.Seconds, 1e-9))))
	if s.Shared > 0 {
		speed += fmt.Sprintf(", %s of it in blocks shared with the source", units.Bytes(s.Shared))
	}
	switch {
	case s.DryRun:
		t.row("would write", fmt.Sprintf("%s (%d bytes)", size, s.Bytes))
		if s.Destination.Dialect.Reflink {
			t.row("would share", "about "+units.Bytes(s.Shared)+" of that with the source, if both are on one XFS or Btrfs")
		}
	case s.Verification != nil && !s.Verification.OK():
		t.row("staged", size)
	case s.Part != "":
		t.row("part "+s.Part, fmt.Sprintf("wrote %s %s; %s", units.Bytes(s.Written), speed, partState(s)))
	case s.Written == 0: // only holes, or all of it by an earlier run
		t.row("complete", size)
	default:
		t.row("wrote", size+" "+speed)
	}
	if len(s.Verified) > 0 {
		t.row("verified", sharesOf(s.Verified))
	}
	if err := t.Flush(); err != nil || s.Verification == nil {
		return err
	}
	fmt.Fprintln(w)
	return s.Verification.WriteText(w)
}

func partState(s *moeckpt.Summary) string {
	switch {
	case s.Published:
		return "the output is complete"
	case len(s.Verifying) > 0:
		return "other parts are verifying " + sharesOf(s.Verifying)
	case len(s.Waiting) == 0:
		return "another part is publishing the output"
	}
	return "waiting for parts " + some(strings.Fields(numbers(s.Waiting)))
}

func sharesOf(indices []int) string {
	if len(indices) == 1 {
		return fmt.Sprint("share ", indices[0])
	}
	return "shares " + some(strings.Fields(numbers(indices)))
}

// writeListings shows in full what a dry run is asked for.
func writeListings(w io.Writer, s *moeckpt.Summary) error {
	t := newTable(w)
	for _, name := range slices.Sorted(maps.Keys(s.Rules)) {
		t.row("rule", name, s.Rules[name])
	}
	for _, name := range s.Carried {
		t.row("carry", name)
	}
	for _, omitted := range s.Omitted {
		t.row("drop", omitted.Name, omitted.Rule)
	}
	for _, file := range s.Files {
		t.row("write", file.Path, units.Bytes(file.Size))
	}
	t.row()
	return t.Flush()
}

// writeOmissions writes a row for each rule by which something was left out.
func writeOmissions(t table, label string, omitted []layouts.Omission) {
	names, bytes := map[string][]string{}, map[string]int64{}
	for _, o := range omitted {
		names[o.Rule], bytes[o.Rule] = append(names[o.Rule], o.Name), bytes[o.Rule]+o.Bytes
	}
	for _, rule := range slices.Sorted(maps.Keys(names)) {
		t.row(label, fmt.Sprintf("%s, %s: %s", rule, units.Bytes(bytes[rule]), some(names[rule])))
	}
}

// describeGPUs points out where splitting the experts too takes more GPUs than one would think.
func describeGPUs(gpus int, g layouts.Grid) string {
	whole := g
	if whole.ETP = 1; g.ETP == g.TP && whole.GPUs() < gpus {
		return fmt.Sprintf("%d GPUs, as --etp is --tp unless given; with --etp 1 it would need %d", gpus, whole.GPUs())
	}
	return fmt.Sprintf("%d GPUs", gpus)
}

func describe(d moeckpt.Description) string {
	return fmt.Sprintf("%s (%s)", d.Path, joinSet(d.Family, d.Layout, d.Grid.String(), describeDialect(d.Dialect)))
}

func describeDialect(d layouts.Dialect) string {
	var words []string
	if d.Impl != "" {
		words = append(words, d.Impl+" names")
	}
	if d.Experts != "" {
		words = append(words, d.Experts+" experts")
	}
	if d.LayerKeys != "" {
		words = append(words, d.LayerKeys+" layers")
	}
	if d.TPExtendEP != nil && *d.TPExtendEP {
		words = append(words, "TP extends EP")
	}
	if d.NanotronVersion != "" {
		words = append(words, "version "+d.NanotronVersion)
	}
	if d.RopeInterleaved != nil && *d.RopeInterleaved {
		words = append(words, "interleaved RoPE")
	}
	if d.OptimizerForm != "" {
		words = append(words, "optimizer form "+d.OptimizerForm)
	}
	for _, name := range slices.Sorted(maps.Keys(d.Set)) {
		words = append(words, name+"="+d.Set[name])
	}
	return joinSet(words...)
}
