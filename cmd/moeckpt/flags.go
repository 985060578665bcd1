package main

import (
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/tensor"
)

// parsed is a flag that is checked as it is read.
type parsed struct {
	kind  string
	parse func(string) error
}

func (p parsed) Set(text string) error { return p.parse(strings.TrimSpace(text)) }
func (p parsed) Type() string          { return p.kind }
func (p parsed) String() string        { return "" }

// flagSet declares a command's flags.
type flagSet struct{ cmd *cobra.Command }

func (f flagSet) parsed(name, kind, usage string, parse func(string) error) {
	f.cmd.Flags().Var(parsed{kind, parse}, name, usage)
}

func (f flagSet) positive(to *int, name, usage string) {
	f.parsed(name, "N", usage, func(text string) (err error) {
		*to, err = parsePositive(text)
		return err
	})
}

func parsePositive(text string) (int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || n < 1 {
		return 0, fmt.Errorf("want a positive whole number")
	}
	return n, nil
}

func (f flagSet) number(name, usage string, set func(float64)) {
	f.parsed(name, "X", usage, func(text string) error {
		x, err := strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
			return fmt.Errorf("want a finite number")
		}
		set(x)
		return nil
	})
}

func (f flagSet) size(to *int64, name, usage string) {
	f.parsed(name, "SIZE", usage, func(text string) (err error) {
		*to, err = units.ParseBytes(text)
		return err
	})
}

// choice takes one of some words, in any letter case.
func (f flagSet) choice(name, usage string, choices []string, set func(string)) {
	f.parsed(name, strings.Join(choices, "|"), usage, func(text string) error {
		if text = strings.ToLower(text); !slices.Contains(choices, text) {
			return fmt.Errorf("valid: %s", strings.Join(choices, " "))
		}
		set(text)
		return nil
	})
	f.complete(name, choices, cobra.ShellCompDirectiveNoFileComp)
}

// optionalBool tells a flag that was not given from one that was set to false.
func (f flagSet) optionalBool(to **bool, name, usage string) {
	f.cmd.Flags().BoolFunc(name, usage, func(text string) error {
		value, err := strconv.ParseBool(strings.ToLower(text))
		*to = &value
		return err
	})
}

func (f flagSet) complete(name string, choices []string, directive cobra.ShellCompDirective) {
	cobra.CheckErr(f.cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, directive)))
}

func layoutNames() []string {
	var names []string
	for _, layout := range layouts.All() {
		names = append(names, layout.Name())
	}
	return append(names, rules.Builtins()...)
}

func (f flagSet) source(o *moeckpt.OpenOptions) {
	f.heading("Source")
	f.cmd.Flags().StringVar(&o.From, "from", "", "the source's `LAYOUT`, if it cannot be detected")
	f.complete("from", layoutNames(), cobra.ShellCompDirectiveDefault)
	f.cmd.Flags().StringVar(&o.Config, "config", "", "`PATH` of a Hugging Face config or model, or an earlier output, for what the source cannot say")
	f.parsed("set", "NAME=VALUE", "a parameter of a rule file (repeatable)", func(text string) error {
		name, value, ok := strings.Cut(text, "=")
		if !ok || name == "" {
			return fmt.Errorf("want name=value")
		}
		if o.Set == nil {
			o.Set = map[string]string{}
		}
		o.Set[strings.TrimSpace(name)] = strings.TrimSpace(value)
		return nil
	})
}

// noSource accepts the flags that scripts may give to any command, where there is no source to apply them to.
func (f flagSet) noSource() {
	for _, name := range []string{"from", "config"} {
		f.cmd.Flags().String(name, "", "")
		f.cmd.Flags().Lookup(name).Hidden = true
	}
}

func (f flagSet) grid(g *layouts.Grid) {
	f.heading("Grid")
	f.positive(&g.TP, "tp", "tensor-parallel size")
	f.positive(&g.PP, "pp", "pipeline stages")
	f.positive(&g.VPP, "vpp", "virtual stages on each pipeline rank")
	f.positive(&g.EP, "ep", "expert-parallel size")
	f.positive(&g.ETP, "etp", "tensor-parallel size of the experts (default: --tp)")
	f.positive(&g.DP, "dp", "data-parallel size, where the optimizer's files depend on it")
	f.parsed("pp-layers", "N,N,...", "layers on each pipeline stage", func(text string) error {
		g.PPLayers = nil
		for word := range strings.SplitSeq(text, ",") {
			layers, err := strconv.Atoi(strings.TrimSpace(word))
			if err != nil || layers < 0 {
				return fmt.Errorf("want numbers of layers, such as 3,4,4,3")
			}
			g.PPLayers = append(g.PPLayers, layers)
		}
		return nil
	})
	f.positive(&g.TP2, "tp2", "second tensor axis of a 2D rule file")
}

func (f flagSet) dialect(d *layouts.Dialect) {
	f.heading("Dialect")
	f.choice("experts", "Megatron: how experts are stored", []string{"sequential", "te-grouped", "legacy-grouped"}, func(s string) { d.Experts = s })
	f.choice("impl", "Megatron: whose tensor names to use", []string{"local", "te"}, func(s string) { d.Impl = s })
	f.choice("layer-keys", "megatron-dist: how alike layers are stored; slime loads numbered", []string{"stacked", "numbered"}, func(s string) { d.LayerKeys = s })
	f.positive(&d.VocabMultiple, "vocab-multiple", "pad the vocabulary to a multiple of N x --tp (Megatron's default: 128)")
	f.choice("vocab-padding", "how to fill padding rows if the source has none", []string{"zero", "mean"}, func(s string) { d.VocabPadding = s })
	f.optionalBool(&d.TPExtendEP, "tp-extend-ep", "MindSpeed: deal whole experts over the tensor ranks too")
	f.cmd.Flags().StringVar(&d.NanotronVersion, "nanotron-version", "", "nanotron: checkpoint `VERSION`; 1.2 has the doubled file names")
	f.optionalBool(&d.RopeInterleaved, "rope-interleaved", "nanotron: rotate adjacent channels")
	f.maxShardSize(&d.MaxShardSize)
}

func (f flagSet) maxShardSize(to *int64) {
	f.size(to, "max-shard-size", "Hugging Face: the largest file, such as 5GB")
}

var dtypeFlags = map[string]tensor.DType{"bf16": tensor.BF16, "f16": tensor.F16, "f32": tensor.F32, "fp8": tensor.F8E4M3}

func (f flagSet) edits(e *moeckpt.Edits) {
	f.heading("Edits")
	flags := f.cmd.Flags()
	f.choice("dtype", "cast the weights; fp8 is block-scaled, for serving", []string{"bf16", "f16", "f32", "fp8"}, func(s string) { e.DType = dtypeFlags[s] })
	flags.StringArrayVar(&e.Adapters, "adapter", nil, "merge the LoRA adapter at `PATH`, saved by peft or Megatron-Bridge (repeatable)")
	f.positive(&e.AddZeroExperts, "add-zero-experts", "add N zero experts to each MoE layer, leaving the function unchanged")
	f.number("zero-bias", "the new zero experts' selection bias, to make them live at once (lossy)", func(x float64) { e.ZeroBias = &x })
	flags.BoolVar(&e.RemoveZeroExperts, "remove-zero-experts", false, "take zero experts out")
	flags.StringArrayVar(&e.Drop, "drop", nil, "leave out the tensors that match `GLOB` (repeatable)")
	flags.BoolVar(&e.AllowLossy, "allow-lossy", false, "go on where the result would compute another function")
}

func (f flagSet) device(to *string) {
	f.cmd.Flags().StringVar(to, "device", "auto", "the `DEVICE` that runs the forward pass: auto, cpu, cuda or cuda:N")
	f.complete("device", []string{"auto", "cpu", "cuda"}, cobra.ShellCompDirectiveNoFileComp)
}

func (f flagSet) limits(jobs *int, memory *int64) {
	f.positive(jobs, "jobs", "threads (default: one for each core)")
	f.parsed("max-memory", "SIZE", "keep the process's memory under this, such as 512MiB", func(text string) (err error) {
		if *memory, err = units.ParseBytes(text); err == nil {
			// The program's code and a conversion's buffers, which take a quarter, lie outside the runtime's count.
			const programText = 24 << 20
			heapFloor = nil
			debug.SetMemoryLimit(max(*memory/4*3-programText, programText))
		}
		return err
	})
}

func (f flagSet) run(o *moeckpt.RunOptions) {
	f.heading("Running")
	flags := f.cmd.Flags()
	flags.BoolVar(&o.DryRun, "dry-run", false, "list the files and what is carried or left out, and write nothing")
	flags.BoolVar(&o.Overwrite, "overwrite", false, "replace an earlier output of moeckpt, once the new one is whole")
	flags.BoolVar(&o.Resume, "resume", false, "go on with an unfinished output")
	flags.StringVar(&o.Part, "part", "", "do the share `I/N` of the work (I from 0), or auto under Slurm, Kubernetes or torchrun")
	f.limits(&o.Jobs, &o.MaxMemory)
	flags.BoolVar(&o.NoSync, "no-sync", false, "do not wait for the disk")
}

func (f flagSet) output(t *terminal) {
	f.heading("Messages")
	f.cmd.Flags().BoolVar(&t.json, "json", false, "write the result as one JSON document")
	f.cmd.Flags().BoolVarP(&t.quiet, "quiet", "q", false, "show no progress, and no summary of what was written")
}
