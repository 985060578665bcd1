package rules

import (
	"slices"

	"go.yaml.in/yaml/v3"
)

// lastAxis is the most negative axis that a tensor can have.
const lastAxis = -16

func (p *parser) rule(n *yaml.Node) *rule {
	fields := p.fields(n, "a rule",
		"match", "fuse", "as", "split", "chunks", "cut", "transpose", "replicate", "rank0", "carry", "optional")
	r := &rule{
		at:        p.at(n),
		renames:   fields["as"] != nil,
		optional:  p.flag(fields["optional"]),
		carry:     p.flag(fields["carry"]),
		transpose: p.flag(fields["transpose"]),
		rank0:     p.axes(fields["rank0"], p.layout.axes),
		chunks:    p.ratio(fields["chunks"]),
	}
	if r.forms = p.forms(n, fields); p.err != nil {
		return r
	}
	for _, item := range p.list(fields["split"], len(axisNames)) {
		r.splits = append(r.splits, p.split(item, r))
	}
	p.fusedChunks(n, r)
	p.cut(n, fields["cut"], r)
	p.checkPlacement(n, r, p.flag(fields["replicate"]))
	if r.carry && (r.renames || r.transpose) {
		p.failf(n, "a carried tensor is kept as it is: it cannot be renamed or transposed")
	}
	return r
}

func (p *parser) forms(n *yaml.Node, fields map[string]*yaml.Node) []form {
	match, fuse, as := p.patternList(fields["match"], ""), p.patternList(fields["fuse"], ""), p.patternList(fields["as"], "")
	logical := slices.Concat(match, fuse)
	switch {
	case (match == nil) == (fuse == nil):
		p.failf(n, "a rule has either match or fuse")
	case fuse != nil && (len(fuse) < 2 || as == nil):
		p.failf(n, "fuse lists two or more tensors, and needs `as` to name the result")
	case logical[0].expert == localExpert:
		p.failf(n, "%s is for stored names; match on %s", localExpert, globalExpert)
	case as != nil && as[0].expert != "" && logical[0].expert == "":
		p.failf(fields["as"], "%q numbers experts, but %q has no %s", as[0].text, logical[0].text, globalExpert)
	case as != nil:
		p.sameWildcards(fields["as"], logical[0], slices.Concat(logical, as)...)
	}
	p.sameExperts(n, logical)
	p.sameExperts(n, as)
	if fuse != nil {
		return []form{{fuse, as}}
	}
	forms := make([]form, len(match))
	for i := range match {
		if forms[i] = (form{match[i : i+1], as}); as == nil {
			forms[i].stored = forms[i].logical
		}
	}
	return forms
}

func (p *parser) split(n *yaml.Node, r *rule) split {
	fields := p.fields(n, "a split", "axis", "over", "multiple", "pad", "size", "offset")
	s := split{
		axis:     p.number(p.need(n, fields, "axis"), lastAxis),
		over:     p.axes(fields["over"], p.layout.axes),
		multiple: p.quantity(fields["multiple"]),
		pad:      p.quantity(fields["pad"]),
		size:     p.quantity(fields["size"]),
	}
	if s.over == nil {
		s.over = []axis{tp}
	}
	switch {
	case s.multiple.given() && s.pad.given():
		p.failf(n, "a split is either uneven (multiple) or padded (pad)")
	case s.pad.given() != s.size.given():
		p.failf(n, "pad and size go together: size names the parameter that tells a merge where the padding begins")
	}
	if n := fields["offset"]; n != nil {
		offset := p.compile(n, p.text(n))
		if s.offset = &offset; r.hasExperts() || offset.expert != "" || r.chunks != nil || len(r.forms[0].logical) > 1 {
			p.failf(n, "a shard of chunks, fused tensors or experts has no single offset")
		}
		for _, f := range r.forms {
			p.sameWildcards(n, f.logical[0], offset)
		}
	}
	return s
}

// ratio reads a list of proportions, or a count of equal parts.
func (p *parser) ratio(n *yaml.Node) []quantity {
	if n != nil && resolved(n).Kind == yaml.ScalarNode {
		count := p.number(n, 1)
		if count > maxList {
			p.failf(n, "%d parts; the limit is %d", count, maxList)
			return nil
		}
		return equalParts(count)
	}
	var ratio []quantity
	for _, item := range p.list(n, maxList) {
		ratio = append(ratio, p.quantity(item))
	}
	return ratio
}

func equalParts(count int) []quantity { return slices.Repeat([]quantity{{number: 1}}, count) }

// fusedChunks makes each fused tensor a chunk.
func (p *parser) fusedChunks(n *yaml.Node, r *rule) {
	switch fused := len(r.forms[0].logical); {
	case fused > 1 && r.chunks == nil:
		r.chunks = equalParts(fused)
	case fused > 1 && len(r.chunks) != fused:
		p.failf(n, "%d tensors are fused, but chunks has %d parts", fused, len(r.chunks))
	case fused == 1 && r.chunks != nil && r.splits == nil:
		p.failf(n, "chunks says how a tensor is split, but the rule has no split")
	}
}

func (p *parser) cut(ruleNode, n *yaml.Node, r *rule) {
	names := len(r.forms[0].stored)
	if (n != nil) != (names > 1) {
		p.failf(ruleNode, "cut and a list of names under `as` go together")
	}
	if n == nil {
		return
	}
	fields := p.fields(n, "a cut", "axis", "ratio")
	r.cutAxis, r.cutRatio = p.number(p.need(n, fields, "axis"), lastAxis), p.ratio(fields["ratio"])
	if r.cutRatio == nil {
		r.cutRatio = equalParts(names)
	}
	if len(r.cutRatio) != names {
		p.failf(n, "the ratio has %d parts, but `as` has %d names", len(r.cutRatio), names)
	}
}

// checkPlacement requires a rule to say where its tensors go, and to use each grid axis once.
func (p *parser) checkPlacement(n *yaml.Node, r *rule, replicate bool) {
	used := slices.Concat(r.varies(), r.rank0)
	ways := slices.DeleteFunc([]bool{replicate, r.carry, len(used) > 0}, func(said bool) bool { return !said })
	if len(ways) != 1 {
		p.failf(n, "a rule says one of: replicate; carry; or any of split, rank0 and %s", globalExpert)
	}
	for i, a := range used {
		if !slices.Contains(p.layout.axes, a) {
			p.failf(n, "the rule needs the axis %v, but the grid is %s", a, timesOf(p.layout.axes))
		}
		if slices.Contains(used[:i], a) {
			p.failf(n, "the rule uses the grid axis %v twice", a)
		}
	}
	if r.forms[0].stored[0].expert == globalExpert && len(p.layout.stacked([]axis{ep})) > 0 {
		p.failf(n, "ep ranks that share a file must give their experts the same names: use %s in `as`", localExpert)
	}
}
