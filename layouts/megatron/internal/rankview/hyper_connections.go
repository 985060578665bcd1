package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// addHyperConnection reads a module whose outputs are those for reading (pre), writing (post) and mixing (res), in turn.
func addHyperConnection(share verify.Share, b model.Block, m module) {
	roles := b.Hyper()
	share[roles.Weight], share[roles.Bias] = m.get("mapping_proj.weight"), m.get("bias")
	share[roles.Scale] = verify.Join(0, m.get("alpha_pre"), m.get("alpha_post"), m.get("alpha_res"))
}

// addCollapse reads what makes one stream of all at the end of a module.
func addCollapse(share verify.Share, roles model.HyperRoles, m module) {
	share[roles.Weight], share[roles.Bias], share[roles.Scale] = m.get("hc_head_fn"), m.get("hc_head_base"), m.get("hc_head_scale")
}
