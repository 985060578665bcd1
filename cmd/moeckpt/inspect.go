package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/units"
)

func inspectCommand(t *terminal) *cobra.Command {
	var o moeckpt.OpenOptions
	var tensors bool
	var gpus int
	cmd := &cobra.Command{
		Use:   "inspect PATH",
		Short: "Describe a checkpoint from its headers",
		Example: `  moeckpt inspect tiny
  moeckpt inspect tiny --gpus 8
  moeckpt inspect tiny-megatron --tensors --json`,
		Args: operands(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			in, err := moeckpt.Inspect(cmd.Context(), args[0], o)
			if err == nil && gpus > 0 {
				err = in.FitGPUs(gpus)
			}
			if err != nil {
				return err
			}
			if !tensors {
				in.Tensors = nil
			}
			return t.result(in, func(w io.Writer) error { return writeInspection(w, in) })
		},
	}
	cmd.Flags().BoolVar(&tensors, "tensors", false, "list every stored tensor")
	flagSet{cmd}.positive(&gpus, "gpus", "list Megatron's grids for N GPUs, with the bytes on the fullest rank")
	flagSet{cmd}.source(&o)
	flagSet{cmd}.output(t)
	return cmd
}

func writeInspection(w io.Writer, in *moeckpt.Inspection) error {
	t, a := newTable(w), in.Architecture
	t.row("path", in.Path)
	t.row("layout", joinSet(in.Layout, describeDialect(in.Dialect)))
	if in.SavedBy != "" {
		t.row("saved by", in.SavedBy)
	}
	if in.Adapter != nil {
		writeAdapter(t, in.Path, in.Adapter)
	} else {
		t.row("family", cmp.Or(in.Family, "unknown"))
	}
	if in.Iteration > 0 {
		t.row("iteration", in.Iteration)
	}
	if o := in.Optimizer; o != nil {
		t.row("optimizer", joinSet(o.Name, o.Form))
	}
	if a == nil {
		t.row("parameters", units.Count(in.Parameters))
	} else {
		t.row("model", describeArchitecture(a))
		t.row("parameters", fmt.Sprintf("%s, %s active", units.Count(in.Parameters), units.Count(a.ActiveParameters)))
	}
	var dtypes []string
	for _, dtype := range slices.Sorted(maps.Keys(in.DTypes)) {
		dtypes = append(dtypes, dtype.String()+" "+units.Bytes(in.DTypes[dtype]))
	}
	t.row("dtypes", joinSet(dtypes...))
	if grid := in.Grid.String(); grid != "" && a != nil {
		t.row("grid", fmt.Sprintf("%s; about %s a rank", grid, units.Bytes(a.BytesPerRank)))
	} else if grid != "" {
		t.row("grid", grid)
	}
	if len(in.Files) > 0 {
		largest := slices.MaxFunc(in.Files, func(a, b moeckpt.FileSize) int { return cmp.Compare(a.Size, b.Size) })
		t.row("files", fmt.Sprintf("%s in all; the weights are in %s, the largest of %s",
			units.Bytes(in.TotalBytes), display.Count(len(in.Files), "file"), units.Bytes(largest.Size)))
	}
	if len(in.Carried) > 0 {
		t.row("carried", display.Count(len(in.Carried), "tensor")+": "+some(in.Carried))
	}
	if len(in.Assets) > 0 {
		t.row("also stored", some(in.Assets))
	}
	writeOmissions(t, "also stored", in.Omitted)
	if a != nil {
		t.row("allows", fmt.Sprintf("--tp %s; --pp 1 to %d; --ep %s; --etp %s (in Megatron)", numbers(a.ValidTP), a.Layers, numbers(a.ValidEP), numbers(a.ValidETP)))
	}
	for _, problem := range in.Problems {
		t.row("problem", problem)
	}
	if len(in.Problems) == 0 {
		t.row("problems", "none found in the headers")
	}
	if len(in.Tensors) > 0 {
		t.row()
	}
	for _, stored := range in.Tensors {
		t.row(stored.File, stored.Name, stored.DType, stored.Shape)
	}
	if err := t.Flush(); err != nil || in.GPUs == 0 {
		return err
	}
	return writeGrids(w, in)
}

func writeGrids(w io.Writer, in *moeckpt.Inspection) error {
	const most = 40
	fmt.Fprintf(w, "\n%s for %s, by the bytes on the fullest rank (distributed Adam; no gradients or activations)\n",
		display.Count(len(in.Grids), "grid"), display.Count(in.GPUs, "GPU"))
	t := newTable(w)
	t.row("--tp", "--pp", "--ep", "--etp", "DP", "weights", "optimizer", "both")
	for _, fit := range in.Grids[:min(most, len(in.Grids))] {
		g := fit.Grid
		t.row(g.TP, g.PP, g.EP, g.ETP, g.DP, units.Bytes(fit.WeightBytes), units.Bytes(fit.OptimizerBytes), units.Bytes(fit.WeightBytes+fit.OptimizerBytes))
	}
	err := t.Flush()
	if len(in.Grids) > most {
		fmt.Fprintf(w, "and %d larger ones, which --json lists\n", len(in.Grids)-most)
	}
	return err
}

func describeArchitecture(a *moeckpt.Architecture) string {
	if a.MoELayers == 0 && a.MTPLayers == 0 {
		return fmt.Sprintf("%s, hidden %d, no experts, vocabulary %d", display.Count(a.Layers, "layer"), a.Hidden, a.Vocab)
	}
	layers := fmt.Sprintf("%s (%d MoE)", display.Count(a.Layers, "layer"), a.MoELayers)
	if a.MTPLayers > 0 {
		layers += fmt.Sprintf(" + %d MTP", a.MTPLayers)
	}
	experts := display.Count(a.Experts, "expert")
	if a.ZeroExperts > 0 {
		experts += fmt.Sprintf(" + %d zero", a.ZeroExperts)
	}
	return fmt.Sprintf("%s, hidden %d, %s, top-%d, vocabulary %d", layers, a.Hidden, experts, a.TopK, a.Vocab)
}
