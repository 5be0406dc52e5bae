from jaxsocial.data.loading.collate import ViewsCollator as ViewsCollator  # fmt: skip
