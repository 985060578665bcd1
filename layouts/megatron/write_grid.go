package megatron

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
)

// chooseGrid fills in the sizes that were not named, from kept where they are valid, and refuses a
// grid that the framework could not load.
func (p *plan) chooseGrid(asked layouts.Grid, kept grid.Grid) (grid.Grid, error) {
	arch, d := p.arch, p.dialect
	g := grid.Grid{TP: cmp.Or(asked.TP, kept.TP, 1), EP: cmp.Or(asked.EP, kept.EP, 1)}
	if err := p.checkTP(g.TP); err != nil {
		return g, err
	}
	g.ETP = cmp.Or(asked.ETP, kept.ETP, g.TP)
	if arch.MoE.Experts == 0 || asked.ETP == 0 && p.checkExperts(g) != nil {
		g.ETP = g.TP
	}
	if err := p.checkExperts(g); err != nil {
		return g, err
	}
	var err error
	if g.Pipeline, err = grid.ChoosePipeline(len(arch.Layers), asked, kept.Pipeline); err != nil {
		return g, err
	}
	if g.Pipeline, err = p.settleStages(g.Pipeline, asked); err != nil {
		return g, err
	}
	if p.layout.layerList && g.VPP > 1 && !grid.AllEqual(g.ChunkLayers) {
		return g, fmt.Errorf("%s needs virtual stages of one size, and --pp %d with --vpp %d gives %v layers; use --vpp 1",
			arch.Framework.Name, g.PP, g.VPP, g.ChunkLayers)
	}
	if p.layout.mtpVaries() && len(arch.MTP) > 0 && d.MTPModule == blocks.MTPTransformerLayer && g.ChunkLayers[len(g.ChunkLayers)-1] == 0 {
		return g, fmt.Errorf("the stages have %v layers, and with none in the last, the releases before 0.17 disagree on where the final norm lies; "+
			"give it one with --pp-layers, or use --to %s", g.ChunkLayers, nameDist)
	}
	if ranks := g.StageSize() * g.PP; ranks > grid.MaxRanks {
		return g, fmt.Errorf("%v has %d ranks; the limit is %d", g.Public(), ranks, grid.MaxRanks)
	}
	return g, nil
}

func (p *plan) checkTP(tp int) error {
	fault := p.arch.TPFault(p.dialect, tp)
	if fault == "" {
		return nil
	}
	valid := slices.DeleteFunc(layouts.Divisors(cmp.Or(p.arch.Attention.Heads, p.arch.Layers[0].Splits().TP)), func(n int) bool { return p.arch.TPFault(p.dialect, n) != "" })
	return fmt.Errorf("--tp %d does not divide %s; valid: %s", tp, fault, grid.Spaced(valid))
}

func (p *plan) checkExperts(g grid.Grid) error {
	m, d := &p.arch.MoE, p.dialect
	if m.Experts == 0 {
		return cond.Pick(g.EP == 1, nil, fmt.Errorf("--ep %d needs experts, and the model has none; valid: 1", g.EP))
	}
	if err := layouts.CheckDivides("ep", g.EP, m.Experts, "experts"); err != nil {
		return err
	}
	switch {
	case m.ZeroExperts%g.EP != 0:
		valid := slices.DeleteFunc(layouts.Divisors(m.ZeroExperts), func(n int) bool { return m.Experts%n != 0 })
		return fmt.Errorf("--ep %d does not divide %d zero experts; valid: %s", g.EP, m.ZeroExperts, grid.Spaced(valid))
	case d.ExtendEP && g.ETP != g.TP:
		return fmt.Errorf("--etp %d does not go with --tp-extend-ep, which keeps experts whole; leave --etp out", g.ETP)
	case d.ExtendEP:
		return layouts.CheckDivides("tp", g.TP, m.Experts/g.EP, "experts of an expert rank, as --tp-extend-ep needs")
	}
	fault := p.etpFault(g, g.ETP)
	if fault == "" {
		return nil
	}
	valid := slices.DeleteFunc(layouts.Divisors(m.Width), func(n int) bool { return p.etpFault(g, n) != "" })
	if g.ETP == g.TP {
		fault = "(by default the same as --tp) " + fault
	}
	if len(valid) == 0 {
		return fmt.Errorf("--etp %d %s, and no other goes with --tp %d and --ep %d; use an --ep that divides --tp", g.ETP, fault, g.TP, g.EP)
	}
	return fmt.Errorf("--etp %d %s; valid: %s", g.ETP, fault, grid.Spaced(valid))
}

// etpFault says why etp ranks of this grid cannot share an expert, if they cannot.
func (p *plan) etpFault(g grid.Grid, etp int) string {
	switch m, own := &p.arch.MoE, p.layout.etpFault; {
	case m.Bias && etp != 1:
		return "splits experts that have biases, which Megatron cannot"
	case own != nil && own(g, etp) != "":
		return own(g, etp)
	case etp < 1 || m.Width%etp != 0:
		return fmt.Sprintf("does not divide %d channels of an expert", m.Width)
	case !p.dialect.Dist && g.TP%etp != 0:
		return fmt.Sprintf("does not divide --tp %d, so ranks with different weights would share a file, unless it is written as %s", g.TP, nameDist)
	}
	return ""
}
