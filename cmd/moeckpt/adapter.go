package main

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/moeckpt/moeckpt"
)

var numberInName = regexp.MustCompile(`\.\d+\b`)

func writeAdapter(t table, path string, a *moeckpt.Adapter) {
	t.row("adapter", joinSet(append([]string{a.Format, fmt.Sprint("rank ", a.Rank), fmt.Sprint("alpha ", a.Alpha)}, a.Features...)...))
	t.row("base", cmp.Or(a.Base, "not recorded"))
	var kinds []string
	for _, module := range a.Modules {
		kinds = append(kinds, numberInName.ReplaceAllString(module, ".*"))
	}
	slices.Sort(kinds)
	t.row("modules", fmt.Sprintf("%d: %s", len(a.Modules), some(slices.Compact(kinds))))
	t.row("to merge", "moeckpt convert BASE DST --to hf --adapter "+path)
}
