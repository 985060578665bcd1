package megatron

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// maxRanks bounds the directories of a checkpoint.
const maxRanks = 1 << 16

type grid struct {
	tp, ep, etp int
	pipeline
}

func (g grid) public() layouts.Grid {
	public := layouts.Grid{TP: g.tp, PP: g.pp, VPP: g.vpp, EP: g.ep, ETP: g.etp}
	if stages := g.stageLayers(); !allEqual(stages) {
		public.PPLayers = stages
	}
	return public
}

// A rank is a position within one pipeline stage.
type rank struct{ tp, etp, ep int }

// ranks returns those of the smallest stage that holds the grid. The dense and the expert grid lie
// over the same ranks, so these are not every pair of tensor and expert rank.
func (g grid) ranks() []rank {
	ranks := make([]rank, g.stageSize())
	for r := range ranks {
		ranks[r] = rank{tp: r % g.tp, etp: r % g.etp, ep: r / g.etp % g.ep}
	}
	return ranks
}

func (g grid) stageSize() int {
	size := g.etp * g.ep
	for size%g.tp != 0 {
		size += g.etp * g.ep
	}
	return size
}

func (g grid) directory(stage int, r rank) string {
	name := fmt.Sprintf("mp_rank_%02d", r.tp)
	if g.pp > 1 {
		name += fmt.Sprintf("_%03d", stage)
	}
	if g.ep > 1 {
		name += fmt.Sprintf("_%03d", r.ep)
	}
	return name
}

// on returns the site as one rank holds it.
func (s site) on(g grid, r rank) site {
	s.dense, s.experts, s.width = share{r.tp, g.tp}, share{r.ep, g.ep}, share{r.etp, g.etp}
	if s.extendEP {
		s.experts, s.width = share{r.ep*g.tp + r.tp, g.ep * g.tp}, whole
	}
	return s
}

// chooseGrid fills in the sizes that were not named, from kept where they are valid, and refuses a
// grid that the framework could not load.
func chooseGrid(arch *architecture, d dialect, asked layouts.Grid, kept grid) (grid, error) {
	g := grid{tp: cmp.Or(asked.TP, kept.tp, 1), ep: cmp.Or(asked.EP, kept.ep, 1)}
	if err := checkTP(arch, d, g.tp); err != nil {
		return g, err
	}
	g.etp = cmp.Or(asked.ETP, kept.etp, g.tp)
	if asked.ETP == 0 && g.checkExperts(&arch.moe, d) != nil {
		g.etp = g.tp
	}
	if err := g.checkExperts(&arch.moe, d); err != nil {
		return g, err
	}
	var err error
	if g.pipeline, err = choosePipeline(len(arch.Layers), asked, kept.pipeline); err != nil {
		return g, err
	}
	if d.kind == kindMindSpeed && g.vpp > 1 && !allEqual(g.chunkLayers) {
		return g, fmt.Errorf("MindSpeed needs virtual stages of one size, and --pp %d with --vpp %d gives %v layers; use --vpp 1", g.pp, g.vpp, g.chunkLayers)
	}
	if d.kind == kindTorch && len(arch.MTP) > 0 && d.mtpModule == mtpTransformerLayer && g.endsWithoutLayers() {
		return g, fmt.Errorf("the stages have %v layers, and with none in the last, the releases before 0.17 disagree on where the final norm lies; "+
			"give it one with --pp-layers, or use --to %s", g.chunkLayers, kindDist)
	}
	if ranks := g.stageSize() * g.pp; ranks > maxRanks {
		return g, fmt.Errorf("%v has %d ranks; the limit is %d", g.public(), ranks, maxRanks)
	}
	return g, nil
}

func checkTP(arch *architecture, d dialect, tp int) error {
	fault := tpFault(arch, d, tp)
	if fault == "" {
		return nil
	}
	valid := slices.DeleteFunc(layouts.Divisors(arch.attention.Heads), func(n int) bool { return tpFault(arch, d, n) != "" })
	return fmt.Errorf("--tp %d does not divide %s; valid: %s", tp, fault, spaced(valid))
}

// tpFault names the first thing that tp ranks cannot share, if there is one.
func tpFault(arch *architecture, d dialect, tp int) string {
	a := &arch.attention
	ownsDown := a.IsLatent() && !d.te && d.kind != kindMindSpeed
	for _, size := range []struct {
		split bool
		count int
		what  string
	}{
		{true, a.Heads, "attention heads"},
		// Megatron, but not MindSpeed, lets several ranks share one key head.
		{!a.IsLatent() && (d.kind == kindMindSpeed || tp%a.KVHeads != 0), a.KVHeads, "key-value heads"},
		{!a.IsLatent(), (a.Heads + 2*a.KVHeads) * a.HeadDim, "rows of linear_qkv"},
		{ownsDown, a.Latent.QRank, "rows of linear_q_down_proj"},
		{ownsDown, a.Latent.KVRank + a.Rope.Dim, "rows of linear_kv_down_proj"},
		{true, arch.dense, "channels of the dense MLP"},
		{true, arch.moe.Shared, "channels of the shared experts"},
		{len(arch.MTP) > 0, arch.Hidden, "rows of eh_proj"},
	} {
		if size.split && (tp < 1 || size.count%tp != 0) {
			return fmt.Sprint(size.count, " ", size.what)
		}
	}
	return ""
}

func (g grid) checkExperts(m *model.MoE, d dialect) error {
	if err := layouts.CheckDivides("ep", g.ep, m.Experts, "experts"); err != nil {
		return err
	}
	switch {
	case m.ZeroExperts%g.ep != 0:
		valid := slices.DeleteFunc(layouts.Divisors(m.ZeroExperts), func(n int) bool { return m.Experts%n != 0 })
		return fmt.Errorf("--ep %d does not divide %d zero experts; valid: %s", g.ep, m.ZeroExperts, spaced(valid))
	case d.extendEP && g.etp != g.tp:
		return fmt.Errorf("--etp %d does not go with --tp-extend-ep, which keeps experts whole; leave --etp out", g.etp)
	case d.extendEP:
		return layouts.CheckDivides("tp", g.tp, m.Experts/g.ep, "experts of an expert rank, as --tp-extend-ep needs")
	}
	fault := g.etpFault(m, d, g.etp)
	if fault == "" {
		return nil
	}
	valid := slices.DeleteFunc(layouts.Divisors(m.Width), func(n int) bool { return g.etpFault(m, d, n) != "" })
	if g.etp == g.tp {
		fault = "(by default the same as --tp) " + fault
	}
	if len(valid) == 0 {
		return fmt.Errorf("--etp %d %s, and no other goes with --tp %d and --ep %d; use an --ep that divides --tp", g.etp, fault, g.tp, g.ep)
	}
	return fmt.Errorf("--etp %d %s; valid: %s", g.etp, fault, spaced(valid))
}

// etpFault says why etp ranks of this grid cannot share an expert, if they cannot.
func (g grid) etpFault(m *model.MoE, d dialect, etp int) string {
	switch {
	case m.Bias && etp != 1:
		return "splits experts that have biases, which Megatron cannot"
	case d.kind == kindMindSpeed && etp != 1 && etp != g.tp:
		return "splits an expert over some tensor ranks, and MindSpeed over all or none"
	case d.kind == kindMindSpeed && etp == 1 && g.tp%g.ep != 0 && g.ep%g.tp != 0:
		return fmt.Sprintf("in MindSpeed needs one of --tp %d and --ep %d to divide the other", g.tp, g.ep)
	case etp < 1 || m.Width%etp != 0:
		return fmt.Sprintf("does not divide %d channels of an expert", m.Width)
	case d.kind != kindDist && g.tp%etp != 0:
		return fmt.Sprintf("does not divide --tp %d, so ranks with different weights would share a file, unless it is written as %s", g.tp, kindDist)
	}
	return ""
}

func spaced(numbers []int) string { return strings.Trim(fmt.Sprint(numbers), "[]") }

func allEqual(numbers []int) bool { return len(slices.Compact(slices.Clone(numbers))) <= 1 }
