package storetest

import (
	"os/exec"
	"testing"
)

// Mount shows a directory at another path through bindfs, until the test ends. Like NFS, the mount
// keeps a removed file under a hidden name for as long as it is open. It skips the test where no mount can be made.
func Mount(t *testing.T, dir string, options ...string) string {
	t.Helper()
	mount := t.TempDir()
	if output, err := exec.Command("bindfs", append(options, "--no-allow-other", dir, mount)...).CombinedOutput(); err != nil {
		t.Skipf("no FUSE mount can be made with bindfs: %v %s", err, output)
	}
	t.Cleanup(func() {
		if output, err := exec.Command("fusermount", "-uz", mount).CombinedOutput(); err != nil {
			t.Errorf("unmounting %s: %v %s", mount, err, output)
		}
	})
	return mount
}
