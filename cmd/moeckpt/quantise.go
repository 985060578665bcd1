package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt"
)

var quantisations = []string{"fp8", "fp8-ue8m0", "fp8-channel", "int4", "nvfp4", "mxfp4", "mxfp8"}

func (f flagSet) quantising(e *moeckpt.Edits) {
	f.heading("Quantisation")
	f.choice("quantize", "store the projections in a number format, for serving", quantisations, func(s string) { e.Quantize = s })
	f.cmd.Flags().StringVar(&e.QuantizeLike, "quantize-like", "", "take the formats, modules, names and config of the release at `PATH`")
	f.cmd.Flags().StringArrayVar(&e.Keep, "keep", nil, "leave the modules that match `GLOB` unquantised (repeatable)")
}

// writeRounding writes a row for each kind of matrix, and one for the worst of all.
func writeRounding(t table, kinds []moeckpt.Rounding) {
	for _, r := range kinds {
		t.row("rounding error", fmt.Sprintf("%5.2f%%  %s in %s (%d)", 100*r.Error, r.Kind, r.Format, r.Matrices))
	}
	if len(kinds) > 0 {
		if worst := slices.MaxFunc(kinds, func(a, b moeckpt.Rounding) int { return cmp.Compare(a.WorstError, b.WorstError) }); worst.WorstError > 0 {
			t.row("worst", fmt.Sprintf("%5.2f%%  %s", 100*worst.WorstError, worst.Worst))
		}
	}
}
