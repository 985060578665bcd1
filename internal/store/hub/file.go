package hub

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// A file is a file of a commit.
type file struct {
	*snapshot
	name string
	id   string // the hash of its contents
	size int64

	mu   sync.Mutex
	link *link
}

// A link is where a file's ranges are asked for. A signed one is a secret, and stays out of all messages.
type link struct {
	url  *url.URL
	etag string // of its first answer
}

func (f *file) version() store.Version {
	return store.Version{Size: f.size, Tag: f.repository + "/" + f.name + " " + cmp.Or(f.id, f.commit)}
}

// resolve asks the Hub once where a file is. It names no range, or the URL would be signed for that one alone.
func (f *file) resolve(c *client) (*link, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.link != nil {
		return f.link, nil
	}
	address := *c.endpoint
	address.Path += "/" + f.repository + "/resolve/" + f.commit + "/" + f.name
	response, err := c.send(http.MethodHead, &address, "", c.isHub)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	target, err := response.Location()
	if response.StatusCode == http.StatusOK {
		target = response.Request.URL
	} else if err != nil || !isRedirect(response) {
		return nil, c.refusal(response)
	}
	commit, id := response.Header.Get("X-Repo-Commit"), bareTag(response.Header.Get("X-Linked-Etag"))
	if commit != "" && commit != f.commit || len(id) == len(f.id) && id != f.id {
		return nil, web.Changed(c.path)
	}
	f.link = &link{url: target}
	return f.link, nil
}

func bareTag(etag string) string { return strings.Trim(strings.TrimPrefix(etag, "W/"), `"`) }

// get makes one attempt at a range.
func (f *file) get(c *client, byteRange string) (web.Answer, error) {
	l, err := f.resolve(c)
	if err != nil {
		return web.Answer{}, err
	}
	response, err := c.send(http.MethodGet, l.url, byteRange, func(*url.URL) bool { return true })
	if err != nil {
		return web.Answer{}, err
	}
	if err := f.check(c, l, response); err != nil {
		response.Body.Close()
		return web.Answer{}, err
	}
	return web.Answer{Body: response.Body, ContentRange: response.Header.Get("Content-Range"), ContentLength: response.ContentLength}, nil
}

func (f *file) check(c *client, l *link, response *http.Response) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	status, etag := response.StatusCode, bareTag(response.Header.Get("ETag"))
	switch {
	case status == http.StatusPartialContent:
		if l.etag = cmp.Or(l.etag, etag); etag != "" && etag != l.etag {
			return web.Changed(c.path)
		}
		return nil
	case status == http.StatusOK:
		return nil
	case status == http.StatusRequestedRangeNotSatisfiable:
		return web.Changed(c.path)
	case web.TransientStatus(status) || c.isHub(response.Request.URL):
		return c.refusal(response)
	}
	// The signature has expired, so the next attempt asks for another.
	if f.link == l {
		f.link = nil
	}
	return web.Again(fmt.Errorf("%s, to which the Hub sends downloads, answered %d", response.Request.URL.Host, status))
}
