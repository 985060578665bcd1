package verify

import (
	"fmt"
	"slices"
)

// summarise writes the checks' summaries, and lists what did not run.
func (p *pass) summarise() {
	if p.runs(CheckMoE) {
		p.report.result(CheckMoE).Summary = p.moeSummary()
	}
	if p.whole {
		summary := count(p.tokens, "token") + " through " + count(len(p.forward.Layers), "layer")
		for _, b := range p.forward.Outer {
			if b.Name == blockLogits || b.Name == blockRecordedLogits {
				summary += fmt.Sprintf(", %s error %v", b.Name, b.Error)
			}
		}
		p.report.result(CheckLogits).Summary = summary
	} else {
		p.forward.Unexercised = append(p.forward.Unexercised, "everything outside the MoE blocks")
	}
	if p.broken {
		p.markStopped()
		p.forward.Unexercised = append(p.forward.Unexercised, "everything after the first NaN or infinity")
	}
	for _, s := range p.sides {
		for i := range s.spec.MTP {
			p.forward.Unexercised = append(p.forward.Unexercised, fmt.Sprintf("layer %d (multi-token prediction)", len(s.spec.Layers)+i))
		}
		p.forward.Unexercised = append(p.forward.Unexercised, s.Model.Carried...)
	}
	slices.Sort(p.forward.Unexercised)
	p.forward.Unexercised = slices.Compact(p.forward.Unexercised)
}

// markStopped keeps the checks that a NaN cut short from passing. Only in the head does it leave the MoE blocks whole.
func (p *pass) markStopped() {
	at := p.report.Findings[slices.IndexFunc(p.report.Findings, func(f Finding) bool { return f.NotFinite })]
	for _, check := range []Check{CheckMoE, CheckLogits} {
		if p.runs(check) && at.Block != blockHead {
			result := p.report.result(check)
			result.Status, result.Summary = Stopped, fmt.Sprintf("NaN or infinity in %s, at %s", p.a.Name, at.Place())
		}
	}
}

func (p *pass) moeSummary() string {
	blocks, experts, worst := 0, 0, Measure(0)
	for _, layer := range p.forward.Layers {
		if n := p.spec().Layers[layer.Layer].MoE.Experts; n > 0 {
			blocks, experts = blocks+1, experts+n
		}
		for _, err := range layer.Experts {
			worst = max(worst, err)
		}
		for _, b := range layer.Blocks {
			if b.Name == blockMoE || b.Name == blockRecordedMoE {
				worst = max(worst, b.Error)
			}
		}
	}
	summary := count(experts, "expert") + " in " + count(blocks, "block")
	if p.b != nil || p.expect != nil && len(p.expect.moe) > 0 {
		summary += fmt.Sprint(", worst error ", worst)
	} else {
		summary += ", checked only for NaN and infinity"
	}
	if p.forward.Routing.Tokens > 0 {
		summary += "; " + p.forward.Routing.String()
	}
	return summary
}
